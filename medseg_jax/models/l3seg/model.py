"""L³Seg as a `Model`."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from l3seg_jax import L3Seg, L3SegConfig
from medseg_jax.config.settings import Recipe
from medseg_jax.data.augmentation import zoom
from medseg_jax.data.batch import Batch, Rows
from medseg_jax.data.case import Case
from medseg_jax.data.preprocessing import IMAGENET, normalise
from medseg_jax.errors import UserError
from medseg_jax.models.bases import PretrainedBase
from medseg_jax.models.cost import cost_summary, count_multiply_adds, variable_outline
from medseg_jax.models.extras import EncoderDecoder
from medseg_jax.models.initial import differing_paths, initial_variables
from medseg_jax.models.l3seg.encoders import ENCODERS, SLOTS, TINY
from medseg_jax.models.l3seg.kernel_cases import PLANNED_TOKENS, kernel_cases
from medseg_jax.models.l3seg.prompt_encoder import PromptEncoder
from medseg_jax.models.l3seg.settings import L3SegSettings
from medseg_jax.models.model import Machine, Output, dropout_rngs, output_of
from medseg_jax.models.saved import BaseReference, Provenance, SavedModel
from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_nn import Bert
from medseg_nn.masks import Tree, merge

_ZOOM_RANGE = (0.95, 1.2)
_MEASURED_TOKENS = 24


class L3SegModel(EncoderDecoder):
    """The text encoder's parameters stay with `prompts`: no step needs them."""

    Settings = L3SegSettings
    settings: L3SegSettings

    def __init__(self, recipe: Recipe, machine: Machine) -> None:
        super().__init__(recipe, machine)
        settings = self.settings
        self.augmentation = functools.partial(zoom, probability=settings.zoom_probability, limits=_ZOOM_RANGE)
        self.own_encoder = ENCODERS[settings.vision] if ENCODERS.is_users(settings.vision) else None
        self.normalisation = self.own_encoder.normalisation if self.own_encoder else IMAGENET
        self.prompts: PromptEncoder | None = None
        self._references: dict[str, BaseReference] = {}
        is_needed = {"vision": not self.own_encoder, "text": settings.fusion}
        self._sources = {key: source for key, source in settings.bases.items() if is_needed[key]}

    @functools.cached_property
    def config(self) -> L3SegConfig:
        return self._config({key: SLOTS[key].architecture(source) for key, source in self._sources.items()})

    def make_module(self) -> L3Seg:
        settings, images = self.settings, self.recipe.train.images_at_once(self.machine.device_count)
        # A trial needs the encoder's shapes.
        cases = (
            kernel_cases(self.config, images, settings.image_size)
            if settings.kernels and not self.own_encoder
            else {}
        )
        return self._plain_module().clone(
            dtype=self.dtype, backend=self.machine.choose_backends(cases, self.dtype)
        )

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        return normalise(batch.image, **self.normalisation), batch.tokens, batch.text_mask

    def encode(
        self, variables: Tree, batch: Batch, *, train: bool = False, key: jax.Array | None = None
    ) -> Any:
        images = self.inputs(batch)[0]
        return self.module.apply(
            variables, images, train=train, rngs=dropout_rngs(key), method="encode_image"
        )

    def decode(
        self,
        variables: Tree,
        features: Any,
        batch: Batch,
        *,
        train: bool = False,
        key: jax.Array | None = None,
    ) -> Output:
        shape, inputs = batch.image.shape[:3], (features, batch.text, batch.text_mask)
        options = {"rngs": dropout_rngs(key), "method": "decode", "mutable": "batch_stats"}
        logits, state = self.module.apply(variables, *inputs, size=shape[1:], train=train, **options)
        return output_of(logits, state, shape)

    def trainable_mask(self, params: Tree) -> Tree:
        return self.module.trainable_mask(params)

    def explain(
        self, variables: Tree, features: Any, batch: Batch, logits: Float[Array, "b y x"]
    ) -> dict[str, Float[Array, "b _h _w"]]:
        # The decoder's last features weighted by the class's weights. The head is linear, so it did that.
        return {"Class activation": logits - variables["params"]["decoder"]["head"]["bias"]}

    def reads_prompt(self, case: Case) -> bool:
        return self.settings.fusion

    def prepare_prompts(self, prompts: Iterable[str]) -> None:
        if self.prompts:
            self.prompts.prepare(prompts)

    def batch(self, rows: Rows) -> Batch:
        text = self.prompts(rows.prompts) if self.prompts else ()
        return Batch(rows.arrays["image"], rows.arrays.get("mask"), *text)

    def example_batch(self, size: int, tokens: int = PLANNED_TOKENS) -> Batch:
        side, shape = self.settings.image_size, (size, tokens)
        batch = Batch(np.zeros((size, side, side, 3), np.uint8), np.zeros((size, side, side), np.uint8))
        if not self.settings.fusion:
            return batch
        text = np.zeros((*shape, self.config.text.width), self.dtype)
        return batch.replace(text=text, text_mask=np.ones(shape, bool), tokens=np.zeros(shape, np.int32))

    def load(self, saved: SavedModel | None) -> None:
        if saved is None:
            _ = self.config  # Both encoders are found to fit before the first one's weights download.
        elif (vision := saved.description["bases"].get("vision", {})).get(
            "registered"
        ) and not self.own_encoder:
            ENCODERS.require(vision["source"])
        bases = {
            key: base for key, source in self._sources.items() if (base := SLOTS[key].load(source, saved))
        }
        self.config = self._config({key: base.module.config for key, base in bases.items()})
        self._references = {key: base.reference for key, base in bases.items()}
        self.normalisation = self._normalisation(bases.get("vision"), saved)
        pretrained = {"params": {key: base.params for key, base in bases.items()}}
        if own := self.own_encoder:
            self._references["vision"] = own.reference(self.settings.vision, saved)
            pretrained = merge(pretrained, {name: {"vision": tree} for name, tree in own.variables.items()})
            self._check_own_encoder(own.variables)

        example = self.inputs(self.example_batch(1, tokens=1))
        self.variables = initial_variables(self._plain_module(), example, pretrained, self.recipe.seed, saved)
        if self.settings.fusion:
            text = self.config.text
            tokenizer = PromptTokenizer.of(bases.get("text"), saved, text.vocabulary, text.max_length)
            self.prompts = PromptEncoder(
                Bert(text, self.dtype), self.variables["params"].pop("text"), tokenizer
            )

    def provenance(self, load_all: bool = False) -> Provenance:
        return Provenance(
            {"resize": "bicubic", "size": self.settings.image_size, **self.normalisation},
            dataclasses.asdict(self.config),
            self._references,
            {"text": self.prompts.params} if self.prompts else {},
            self.prompts.tokenizer.files() if self.prompts else {},
        )

    def outline(self) -> tuple[Tree, Tree]:
        variables = variable_outline(self)
        text = variables["params"].pop("text", {})
        return variables, {
            name: tree for name, tree in text.items() if name != "words"
        }  # Those stay on the host.

    def measure(self) -> dict[str, Any]:
        variables, batch = variable_outline(self), self.example_batch(1, _MEASURED_TOKENS)
        vision = count_multiply_adds(self.encode, variables, batch)
        encode_text = functools.partial(self.module.apply, method="encode_text")
        parts = {
            "vision": vision,
            "text": count_multiply_adds(encode_text, variables, batch.tokens) if self.settings.fusion else 0,
            "decoder": count_multiply_adds(self.apply, variables, batch) - vision,
        }
        return cost_summary(self, variables["params"], parts) | {"prompt_tokens": _MEASURED_TOKENS}

    def _config(self, encoders: dict[str, Any]) -> L3SegConfig:
        own = self.settings.model_dump(
            include={"projection", "rank", "fusion", "remat", "dropout", "stochastic_depth"}
        )
        return L3SegConfig(**{key: encoders.get(key) or TINY[key] for key in SLOTS}, **own)

    def _plain_module(self) -> L3Seg:
        return L3Seg(self.config, encoder=self.own_encoder.module if self.own_encoder else None)

    def _normalisation(
        self, vision: PretrainedBase | None, saved: SavedModel | None
    ) -> dict[str, list[float]]:
        """The encoder's own mean and deviation."""
        if saved:
            return {name: saved.description["preprocessing"][name] for name in IMAGENET}
        published = vision.repository.preprocessor() if vision else {}
        return {name: published.get(f"image_{name}", usual) for name, usual in self.normalisation.items()}

    def _check_own_encoder(self, variables: Tree) -> None:
        problem = f"The encoder {self.settings.vision} does not fit L³Seg"
        try:
            shapes = variable_outline(self)
        except ValueError as error:
            raise UserError(f"{problem}. {error}") from error
        needed = {name: tree["vision"] for name, tree in shapes.items() if "vision" in tree}
        if differing := differing_paths(variables, needed):
            raise UserError(f"{problem}: its variables and its module differ at {differing[0]}.")
