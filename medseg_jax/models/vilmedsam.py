"""Simple-ViLMedSAM behind the application's protocol."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from conversion.pretrained import build_module
from medseg_jax.array_cache import ArrayCache
from medseg_jax.data.case import Case
from medseg_jax.data.threads import in_threads
from medseg_jax.devices import in_precision
from medseg_jax.errors import UserError
from medseg_jax.kernels.cases import Cases, GridAttentionCase, images_to_try
from medseg_jax.models.attributor import PUBLISHED, TINY_CLIP, UNSET, Attributor, resolve_bottleneck
from medseg_jax.models.augment import random_flips
from medseg_jax.models.bases import RANDOM_TINY, digest_parameters, fetch_base, load_base
from medseg_jax.models.cost import count_multiply_adds, count_parameters
from medseg_jax.models.initial import initial_variables
from medseg_jax.models.preprocessing import IMAGENET, Letterbox, box_in_square
from medseg_jax.models.protocol import Arrays, Batch, Machine
from medseg_jax.saved_model import SavedModel
from medseg_jax.settings import Recipe, ViLMedSAMSettings
from medseg_nn import dice_bce_loss, partition
from medseg_nn.masks import Tree
from medseg_nn.parameters import variable_shapes
from vilmedsam_jax import (
    SAM_VIT_B,
    SAM_VIT_H,
    SAM_VIT_L,
    Clip,
    ClipConfig,
    DecoderConfig,
    SamConfig,
    ViLMedSAM,
    ViLMedSAMConfig,
    m2ib,
)
from vilmedsam_jax.decoder_attention import decoder_attention
from vilmedsam_jax.refinement import refine_by_affinity

# Saved models that use them rely on these sizes.
_TINY_SAM = SamConfig(
    image_size=64,
    patch=8,
    width=48,
    depth=2,
    heads=2,
    mlp_width=96,
    window=4,
    global_blocks=(1,),
    output_width=64,
)
_TINY_DECODER = DecoderConfig(attention_width=32, heads=2, mlp_width=64)
# The paper's models, which can thus be measured offline.
SAM_NAMES = {
    SAM_VIT_B: "facebook/sam-vit-base",
    SAM_VIT_L: "facebook/sam-vit-large",
    SAM_VIT_H: "facebook/sam-vit-huge",
}
_PUBLISHED_CONFIGS = {name: config for config, name in SAM_NAMES.items()} | {
    "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224": ClipConfig()
}
_FEATURE_CACHE_VERSION = 1
# A cache in a bucket takes tens of milliseconds to answer.
_CONCURRENT_FETCHES = 16
_LOADING = threading.Lock()
# About how many values a block keeps for its gradient, for each token and channel.
_KEPT_PER_CHANNEL = 20


@dataclasses.dataclass(frozen=True, eq=False)
class ViLMedSAMModel:
    """`sam` identifies SAM's base model; a random SAM has none. CLIP stays with the `attributor`."""

    module: ViLMedSAM
    settings: ViLMedSAMSettings
    variables: Tree
    attributor: Attributor
    sam: dict[str, Any] | None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.module.dtype)

    @property
    def preprocessing(self) -> Letterbox:
        config = self.module.config
        return Letterbox(config.image_size, config.sam.patch, self.settings.preprocessing == "authors")

    def trainable_mask(self) -> Tree:
        return self.module.trainable_mask(self.variables["params"])

    def sourceless(self) -> Tree:
        params = {} if self.sam else {"sam": self.variables["params"]["sam"]}
        clip = self.attributor.loaded
        return params | ({"clip": clip.variables["params"]} if clip and not clip.record else {})

    def description(self) -> dict[str, Any]:
        records = {"sam": self.sam, "clip": self.attributor.loaded and self.attributor.loaded.record}
        return {
            "architecture": dataclasses.asdict(self.module.config),
            "preprocessing": {"resize": "bilinear", **dataclasses.asdict(self.preprocessing), **IMAGENET},
            "bases": {key: record for key, record in records.items() if record},
        }

    def files(self) -> dict[str, str]:
        return self.attributor.loaded.tokenizer.files() if self.attributor.loaded else {}

    def reads_prompt(self, case: Case) -> bool:
        return self.settings.prompter and case.attribution is None and self.settings.attribution == "m2ib"

    def remarks(self, cases: Sequence[Case]) -> list[str]:
        remarks = set()
        for word, own in {(c.prompts[0], c.bottleneck) for c in cases if self.reads_prompt(c)}:
            if self.settings.clip == RANDOM_TINY:
                return ["The maps come from a random CLIP, so they carry no meaning of the prompt."]
            values = "β {:g}, σ {:g} and ℓ {}".format(*self.attributor.bottleneck(word, own))
            if any(value is not None for value in self.attributor.chosen(word, own)):
                remarks.add(
                    f"M2IB used the chosen {values}. If tuned on this data, it is not strictly zero-shot."
                )
            elif word.strip().lower() in PUBLISHED:
                remarks.add(
                    f"M2IB used the supplement's {values}, which its authors tuned for {word!r}. "
                    "On their data set for that word, a score is not strictly zero-shot."
                )
        return sorted(remarks)

    def expect(self, prompts: Iterable[str]) -> None:
        self.attributor.expect(prompts)

    def batch(self, inputs: Arrays, prompts: Sequence[str]) -> Batch:
        batch = {"mask": inputs.get("mask"), "map": None}
        if self.settings.prompter:
            maps = in_threads(lambda row: self._map(inputs, *row), enumerate(prompts), _CONCURRENT_FETCHES)
            batch["map"] = np.stack(list(maps))
        if _caches_features(self.settings):
            features = in_threads(self._frozen_features, inputs["image"], _CONCURRENT_FETCHES)
            return batch | {"features": np.stack(list(features))}
        return batch | {"image": inputs["image"]}

    def encode(self, variables: Tree, batch: Batch) -> Any:
        if "features" in batch:
            return batch["features"]
        colours, counts = batch["image"][..., :3], batch["image"][..., 3:]
        mean, std = (np.array(IMAGENET[name], np.float32) for name in ("mean", "std"))
        return self.module.apply(variables, (colours / 255 - mean) / std * counts, method="encode_image")

    def decode(
        self, variables: Tree, features: Any, batch: Batch, train: bool
    ) -> tuple[Float[Array, "b y x"], Tree]:
        logits, state = self.module.apply(
            variables, features, batch["map"], train=train, method="decode", mutable="batch_stats"
        )
        return logits, state["batch_stats"]

    def explain(
        self, variables: Tree, features: Any, batch: Batch, logits: Float[Array, "b y x"]
    ) -> dict[str, Float[Array, "b _h _w"]]:
        maps = collections.OrderedDict()  # `jit` would sort a plain dictionary.
        if self.settings.prompter:
            maps["Initial attribution"] = batch["map"]
            maps["Refined attribution"] = refine_by_affinity(features, batch["map"])
        if self.settings.decoder:
            grid, patch = self.module.config.grid, self.module.config.sam.patch
            region = jax.nn.sigmoid(logits).reshape(-1, grid, patch, grid, patch).mean((2, 4))
            attention = decoder_attention(self.module, variables, features, batch["map"], region)
            maps["Attention to the prompt"], maps["Attention to the image"] = attention
        return maps

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        if not self.settings.flips:
            return batch
        names = [name for name, array in batch.items() if array is not None]
        return {**batch, **dict(zip(names, random_flips(key, *(batch[name] for name in names)), strict=True))}

    def loss(self, logits: Float[Array, "b y x"], batch: Batch) -> Float[Array, ""]:
        return dice_bce_loss(logits, batch["mask"], squared=True)

    def _map(self, inputs: Arrays, row: int, prompt: str) -> Float[np.ndarray, "g g"]:
        if not np.isnan(inputs["given_map"][row, 0, 0]):
            return inputs["given_map"][row]
        own = (
            [None if np.isnan(v) else float(v) for v in inputs["bottleneck"][row]]
            if "bottleneck" in inputs
            else UNSET
        )
        square_map, (height, width) = (
            self.attributor(inputs["clip_image"][row], prompt, own),
            inputs["shape"][row].tolist(),
        )
        box = box_in_square(height, width, len(square_map))
        return 255 * self.preprocessing.map_on_grid(square_map, box, height, width)

    def _frozen_features(self, image: UInt8[np.ndarray, "s s 4"]) -> Float[np.ndarray, "g g c"]:
        with _LOADING:
            cache, encode = self._frozen_encoder
        return cache.get([image], lambda: np.asarray(encode({"image": image[None]})[0], np.float32))

    @functools.cached_property
    def _frozen_encoder(self) -> tuple[ArrayCache, Any]:
        params, config = self.variables["params"]["sam"], self.module.config
        weights = self.sam["sha256"] if self.sam else digest_parameters(params)
        cache = ArrayCache(
            "features", _FEATURE_CACHE_VERSION, weights, config.sam, config.image_size, self.module.dtype
        )
        return cache, functools.partial(
            jax.jit(in_precision(self.dtype, self.encode)), jax.device_put({"params": {"sam": params}})
        )


def build(recipe: Recipe, saved: SavedModel | None, machine: Machine) -> ViLMedSAMModel:
    settings = cast(ViLMedSAMSettings, recipe.model)
    base = load_base("sam", settings.sam, saved)
    module = _fitted(recipe, base and base.module.config, machine)
    pretrained = {"sam": base.params} if base else {}
    variables = initial_variables(
        ViLMedSAM(module.config), _example(module.config), pretrained, recipe.seed, saved, apart=["clip"]
    )
    return ViLMedSAMModel(
        module, settings, variables, Attributor(recipe, saved), base.record if base else None
    )


def outline(recipe: Recipe, machine: Machine) -> tuple[ViLMedSAMModel, Batch, int]:
    settings, rows = cast(ViLMedSAMSettings, recipe.model), recipe.train.batch_size
    module = _fitted(recipe, architecture_of("sam", settings.sam), machine)
    config, size, grid = module.config, module.config.image_size, module.config.grid
    variables = variable_shapes(ViLMedSAM(config).init, *_example(config))
    batch = {
        "mask": jax.ShapeDtypeStruct((rows, size, size), np.uint8),
        "map": jax.ShapeDtypeStruct((rows, grid, grid), np.float32) if settings.prompter else None,
    }
    if _caches_features(settings):
        batch["features"] = jax.ShapeDtypeStruct((rows, grid, grid, config.sam.output_width), np.float32)
    else:
        batch["image"] = jax.ShapeDtypeStruct((rows, size, size, 4), np.uint8)
    clip_bytes = 4 * count_parameters(_outline_clip(settings)[1]) if settings.prompter else 0
    return ViLMedSAMModel(module, settings, variables, Attributor(recipe), None), batch, clip_bytes


def measure(recipe: Recipe) -> dict[str, Any]:
    settings, key = cast(ViLMedSAMSettings, recipe.model), jax.random.key(0)
    # In bfloat16 the convolutions are direct, which is how they are counted everywhere.
    module = ViLMedSAM(model_config(settings, architecture_of("sam", settings.sam)), jnp.bfloat16)
    example = _example(module.config)
    variables = variable_shapes(module.init, *example)
    trainable, frozen = partition(variables["params"], module.trainable_mask(variables["params"]))
    sam = count_multiply_adds(lambda v: module.apply(v, example[0], method="encode_image"), variables)
    costs = {
        "sam": sam,
        "decoder": count_multiply_adds(lambda v: module.apply(v, *example), variables) - sam,
    }

    if settings.prompter:
        clip, frozen["clip"], inputs = _outline_clip(settings)
        layer = resolve_bottleneck("", (None, None, settings.layer), clip.config.vision.depth).layer
        costs["m2ib"] = count_multiply_adds(
            lambda v: m2ib(clip, v, *inputs, layer=layer, keys=key[None]), frozen["clip"]
        )
    return {
        "trainable_parameters": count_parameters(trainable),
        "frozen_parameters": count_parameters(frozen),
        "image_size": settings.image_size,
        "multiply_adds": {"total": sum(costs.values()), **costs},
    }


def architecture_of(key: str, source: str) -> Any:
    if source == RANDOM_TINY:
        return None
    return _PUBLISHED_CONFIGS.get(source) or build_module(fetch_base(key, source, weights=False)).config


def model_config(settings: ViLMedSAMSettings, sam: Any) -> ViLMedSAMConfig:
    if not isinstance(sam, SamConfig | None):
        raise UserError(f"model.sam must be a SAM, and {settings.sam} is not.")
    return ViLMedSAMConfig(
        sam=sam or _TINY_SAM,
        decoder=DecoderConfig() if sam else _TINY_DECODER,
        image_size=settings.image_size,
        rank=settings.rank,
        prompter=settings.prompter,
        interaction=settings.decoder,
        remat=bool(settings.remat),
    )


def _fitted(recipe: Recipe, sam: Any, machine: Machine) -> ViLMedSAM:
    """With `remat: auto`, blocks are recomputed only if keeping them would take a third of the memory."""
    settings = cast(ViLMedSAMSettings, recipe.model)
    config, images = model_config(settings, sam), recipe.train.images_at_once(machine.device_count)
    if settings.remat == "auto":
        kept = _KEPT_PER_CHANNEL * images * config.grid**2 * config.sam.width * config.sam.depth
        config = dataclasses.replace(
            config, remat=kept * machine.dtype.itemsize > machine.memory_per_device / 3
        )
    cases = _kernel_cases(config, images) if settings.fused_attention else {}
    return ViLMedSAM(config, machine.dtype, machine.choose_backends(cases, machine.dtype))


def _kernel_cases(config: ViLMedSAMConfig, images: int) -> Cases:
    sam, decoder, grid = config.sam, config.decoder, config.grid
    images = images_to_try(images, config.image_size)
    windows, heads = images * (-(-grid // sam.window)) ** 2, (sam.heads, sam.width // sam.heads)
    cross = GridAttentionCase(images, grid, decoder.heads, decoder.attention_width // decoder.heads, False)
    return {
        "window_attention": [GridAttentionCase(windows, sam.window, *heads, True)],
        "global_attention": [GridAttentionCase(images, grid, *heads, True)],
        "cross_attention": [cross] if config.interaction else [],
    }


def _caches_features(settings: ViLMedSAMSettings) -> bool:
    return settings.rank == 0 and not settings.flips


def _outline_clip(settings: ViLMedSAMSettings) -> tuple[Clip, Tree, tuple[Array, Array]]:
    """The module, the shapes of its variables, and an example of its inputs."""
    clip = Clip(architecture_of("clip", settings.clip) or TINY_CLIP)
    side = clip.config.vision.image_size
    inputs = jnp.zeros((1, side, side, 3)), jnp.zeros((1, 8), int)
    return clip, variable_shapes(clip.init, *inputs), inputs


def _example(config: ViLMedSAMConfig) -> tuple[np.ndarray, np.ndarray]:
    images = np.zeros((1, config.image_size, config.image_size, 3), np.float32)
    return images, np.zeros((1, config.grid, config.grid), np.float32)
