"""L³Seg behind the application's protocol."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from conversion.pretrained import build_module
from l3seg_jax import L3Seg, L3SegConfig, SwinConfig
from l3seg_jax.window_attention import windows_of
from medseg_jax.data.case import Case
from medseg_jax.errors import UserError
from medseg_jax.kernels.cases import Cases, L3Case, ShiftedWindowsCase, images_to_try
from medseg_jax.models.augment import random_zoom
from medseg_jax.models.bases import RANDOM_TINY, Base, fetch_base, load_base
from medseg_jax.models.cost import count_multiply_adds, count_parameters
from medseg_jax.models.initial import initial_variables
from medseg_jax.models.preprocessing import IMAGENET, Stretch
from medseg_jax.models.prompt_encoder import PromptEncoder
from medseg_jax.models.protocol import Arrays, Batch, Machine
from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_jax.saved_model import SavedModel
from medseg_jax.settings import L3SegSettings, Recipe
from medseg_nn import Bert, BertConfig, dice_bce_loss, partition
from medseg_nn.masks import Tree
from medseg_nn.parameters import variable_shapes

# Saved models that use them rely on these sizes.
_TINY = {
    "vision": SwinConfig(image_size=64, width=24, depths=(1, 1, 1), heads=(1, 2, 4), window=4, mlp_ratio=2),
    "text": BertConfig(vocabulary=4096, width=96, depth=1, heads=2, mlp_width=96),
}
# The paper's encoders, which can thus be measured offline.
_PUBLISHED = {
    "microsoft/swinv2-tiny-patch4-window8-256": SwinConfig(),
    "medicalai/ClinicalBERT": BertConfig(),
}
_ZOOM_RANGE = (0.95, 1.2)
_MEASURED_TOKENS, _PLANNED_TOKENS = 24, 32


@dataclasses.dataclass(frozen=True, eq=False)
class L3SegModel:
    """The text encoder's parameters stay with `prompts`: no step needs them."""

    module: L3Seg
    settings: L3SegSettings
    variables: Tree
    prompts: PromptEncoder | None
    normalisation: dict[str, list[float]]
    bases: dict[str, dict[str, Any]]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.module.dtype)

    @property
    def preprocessing(self) -> Stretch:
        return Stretch(self.settings.image_size)

    def reads_prompt(self, case: Case) -> bool:
        return self.settings.fusion

    def remarks(self, cases: Sequence[Case]) -> list[str]:
        return []

    def trainable_mask(self) -> Tree:
        return self.module.trainable_mask(self.variables["params"])

    def sourceless(self) -> Tree:
        encoders = {
            "vision": self.variables["params"]["vision"],
            "text": self.prompts and self.prompts.params,
        }
        return {key: params for key, params in encoders.items() if params and key not in self.bases}

    def description(self) -> dict[str, Any]:
        return {
            "architecture": dataclasses.asdict(self.module.config),
            "preprocessing": {"resize": "bicubic", "size": self.settings.image_size, **self.normalisation},
            "bases": self.bases,
        }

    def files(self) -> dict[str, str]:
        return self.prompts.tokenizer.files() if self.prompts else {}

    def expect(self, prompts: Iterable[str]) -> None:
        if self.prompts:
            self.prompts.expect(prompts)

    def batch(self, inputs: Arrays, prompts: Sequence[str]) -> Batch:
        text, text_mask = self.prompts(prompts) if self.prompts else (None, None)
        return {"image": inputs["image"], "mask": inputs.get("mask"), "text": text, "text_mask": text_mask}

    def encode(self, variables: Tree, batch: Batch) -> Any:
        mean, std = (np.array(self.normalisation[name], np.float32) for name in ("mean", "std"))
        return self.module.apply(variables, (batch["image"] / 255 - mean) / std, method="encode_image")

    def decode(
        self, variables: Tree, features: Any, batch: Batch, train: bool
    ) -> tuple[Float[Array, "b y x"], Tree]:
        inputs = (features, batch["text"], batch["text_mask"])
        logits, state = self.module.apply(
            variables,
            *inputs,
            size=batch["image"].shape[1:3],
            train=train,
            method="decode",
            mutable="batch_stats",
        )
        return logits, state["batch_stats"]

    def explain(
        self, variables: Tree, features: Any, batch: Batch, logits: Float[Array, "b y x"]
    ) -> dict[str, Float[Array, "b _h _w"]]:
        # The decoder's last features weighted by the class's weights. The head is linear, so it did that.
        return {"Class activation": logits - variables["params"]["decoder"]["head"]["bias"]}

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        image, mask = random_zoom(
            key, batch["image"], batch["mask"], self.settings.zoom_probability, _ZOOM_RANGE
        )
        return {**batch, "image": image, "mask": mask}

    def loss(self, logits: Float[Array, "b y x"], batch: Batch) -> Float[Array, ""]:
        return dice_bce_loss(logits, batch["mask"])


def build(recipe: Recipe, saved: SavedModel | None, machine: Machine) -> L3SegModel:
    settings = cast(L3SegSettings, recipe.model)
    sources = _sources(settings)
    bases = {key: base for key, source in sources.items() if (base := load_base(key, source, saved))}
    config = _config(settings, {key: base.module.config for key, base in bases.items()})
    pretrained = {key: base.params for key, base in bases.items()}
    variables = initial_variables(L3Seg(config), _example(settings, 1), pretrained, recipe.seed, saved)
    module = _fitted(recipe, config, machine)

    prompts = None
    if settings.fusion:
        tokenizer = PromptTokenizer.of(
            bases.get("text"), saved, config.text.vocabulary, config.text.max_length
        )
        prompts = PromptEncoder(Bert(config.text, module.dtype), variables["params"].pop("text"), tokenizer)

    recorded = saved.description["preprocessing"] if saved else _normalisation(bases.get("vision"))
    normalisation = {name: recorded[name] for name in ("mean", "std")}
    records = {key: base.record for key, base in bases.items()}
    return L3SegModel(module, settings, variables, prompts, normalisation, records)


def outline(recipe: Recipe, machine: Machine) -> tuple[L3SegModel, Batch, int]:
    settings = cast(L3SegSettings, recipe.model)
    config, rows, size = _architecture(settings), recipe.train.batch_size, settings.image_size
    variables = variable_shapes(L3Seg(config).init, *_example(settings, 1))
    # The table of words stays on the host.
    text_layers = {
        name: tree for name, tree in variables["params"].pop("text", {}).items() if name != "words"
    }
    model = L3SegModel(_fitted(recipe, config, machine), settings, variables, None, _normalisation(None), {})
    text = jax.ShapeDtypeStruct((rows, _PLANNED_TOKENS, config.text.width), machine.dtype)
    batch = {
        "image": jax.ShapeDtypeStruct((rows, size, size, 3), np.uint8),
        "mask": jax.ShapeDtypeStruct((rows, size, size), np.uint8),
        "text": text if settings.fusion else None,
        "text_mask": jax.ShapeDtypeStruct(text.shape[:2], bool) if settings.fusion else None,
    }
    return model, batch, 4 * count_parameters(text_layers)


def measure(recipe: Recipe) -> dict[str, Any]:
    settings = cast(L3SegSettings, recipe.model)
    # In bfloat16 the convolutions are direct, which is how they are counted everywhere.
    module = L3Seg(_architecture(settings), jnp.bfloat16)
    images, ids = _example(settings, _MEASURED_TOKENS)
    variables = variable_shapes(module.init, images, ids)
    trainable, frozen = partition(variables["params"], module.trainable_mask(variables["params"]))

    total = count_multiply_adds(module.apply, variables, images, ids)
    vision = count_multiply_adds(lambda v: module.apply(v, images, method="encode_image"), variables)
    text = settings.fusion and count_multiply_adds(
        lambda v: module.apply(v, ids, method="encode_text"), variables
    )
    return {
        "trainable_parameters": count_parameters(trainable),
        "frozen_parameters": count_parameters(frozen),
        "image_size": settings.image_size,
        "prompt_tokens": _MEASURED_TOKENS,
        "multiply_adds": {
            "total": total,
            "vision": vision,
            "text": int(text),
            "decoder": total - vision - text,
        },
    }


def _fitted(recipe: Recipe, config: L3SegConfig, machine: Machine) -> L3Seg:
    settings, images = cast(L3SegSettings, recipe.model), recipe.train.images_at_once(machine.device_count)
    cases = _kernel_cases(config, images, settings.image_size) if settings.kernels else {}
    return L3Seg(config, machine.dtype, machine.choose_backends(cases, machine.dtype))


def _kernel_cases(config: L3SegConfig, images: int, image_size: int) -> Cases:
    """Each stage's attention, and its projections of each shape."""
    swin, images = config.vision, images_to_try(images, image_size)
    trains, layers, attentions = config.projection == "dense", [], []
    for stage, heads in enumerate(swin.heads):
        side, width = -(-image_size // (swin.patch << stage)), swin.width << stage
        hidden, windows = int(swin.mlp_ratio * width), windows_of(swin, stage, True, side, side)
        merging = [(2 * width, width)] if stage else []
        shapes = (width, width), (width, hidden), (hidden, width), *merging
        layers += [L3Case(images * side**2, *shape, config.rank) for shape in shapes]
        if stage and config.fusion:
            layers.append(L3Case(images * _PLANNED_TOKENS, config.text.width, width, config.rank))
        attentions.append(ShiftedWindowsCase(images, windows, heads, width, swin.version == 2, trains))
    return {"l3": layers if config.projection == "l3" else [], "window_attention": attentions}


def _architecture(settings: L3SegSettings) -> L3SegConfig:
    """Without loading any weights."""
    encoders = {
        key: _PUBLISHED.get(source) or build_module(fetch_base(key, source, weights=False)).config
        for key, source in _sources(settings).items()
        if source != RANDOM_TINY
    }
    return _config(settings, encoders)


def _sources(settings: L3SegSettings) -> dict[str, str]:
    return {"vision": settings.vision} | ({"text": settings.text} if settings.fusion else {})


def _config(settings: L3SegSettings, encoders: dict[str, Any]) -> L3SegConfig:
    vision, text = (encoders.get(key, _TINY[key]) for key in ("vision", "text"))
    if not isinstance(vision, SwinConfig):
        raise UserError(f"model.vision must be a Swin Transformer, and {settings.vision} is not.")
    if not isinstance(text, BertConfig):
        raise UserError(f"model.text must be a BERT or a DistilBERT, and {settings.text} is not.")
    return L3SegConfig(vision, text, settings.projection, settings.rank, settings.fusion, settings.remat)


def _example(settings: L3SegSettings, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((1, settings.image_size, settings.image_size, 3), np.float32), np.zeros(
        (1, tokens), np.int32
    )


def _normalisation(vision: Base | None) -> dict[str, list[float]]:
    """The encoder's own mean and deviation. Every published Swin has ImageNet's."""
    published = vision.repository.preprocessor() if vision else {}
    return {name: published.get(f"image_{name}", default) for name, default in IMAGENET.items()}
