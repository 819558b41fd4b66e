"""Simple-ViLMedSAM as a `Model`."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from medseg_jax.config.settings import Recipe
from medseg_jax.data.augmentation import flips_and_turns
from medseg_jax.data.batch import Batch, Rows
from medseg_jax.data.case import Case
from medseg_jax.data.preprocessing import IMAGENET, normalise
from medseg_jax.models.bases import RANDOM_TINY
from medseg_jax.models.extras import EncoderDecoder
from medseg_jax.models.initial import initial_variables
from medseg_jax.models.model import Machine, Output, dropout_rngs
from medseg_jax.models.saved import BaseReference, Provenance, SavedModel
from medseg_jax.models.vilmedsam import costs
from medseg_jax.models.vilmedsam.architecture import SAM, kernel_cases, model_config, needs_remat
from medseg_jax.models.vilmedsam.attributor import Attributor
from medseg_jax.models.vilmedsam.bottleneck import chosen_values, remark_on
from medseg_jax.models.vilmedsam.frozen_sam import FrozenSam
from medseg_jax.models.vilmedsam.letterbox import Letterbox, box_in_square
from medseg_jax.models.vilmedsam.settings import ViLMedSAMSettings
from medseg_jax.runtime.devices import in_precision
from medseg_jax.runtime.threads import in_threads
from medseg_nn.masks import Tree
from vilmedsam_jax import ViLMedSAM, ViLMedSAMConfig
from vilmedsam_jax.decoder_attention import decoder_attention
from vilmedsam_jax.refinement import refine_by_affinity

# A cache in a bucket takes tens of milliseconds to answer.
_CONCURRENT_FETCHES = 16
_LOADING = threading.Lock()


class ViLMedSAMModel(EncoderDecoder):
    """A batch's `maps` are `valid`, `attribution` and, if SAM's are cached, `features`.

    CLIP stays with the `attributor`.
    """

    Settings = ViLMedSAMSettings
    SQUARED_DICE = True
    settings: ViLMedSAMSettings

    def __init__(self, recipe: Recipe, machine: Machine) -> None:
        super().__init__(recipe, machine)
        settings = self.settings
        self.augmentation = flips_and_turns if settings.flips else None
        self.attributor = Attributor(recipe)
        self._sam_varies = (
            bool(settings.rank or settings.flips or settings.stochastic_depth) or not recipe.augment.is_off
        )
        self._reference: BaseReference | None = None

    @functools.cached_property
    def config(self) -> ViLMedSAMConfig:
        return model_config(self.settings, SAM.architecture(self.settings.sam))

    @functools.cached_property
    def preprocessing(self) -> Letterbox:
        return Letterbox(
            self.settings.image_size, self.config.sam.patch, self.settings.preprocessing == "authors"
        )

    def make_module(self) -> ViLMedSAM:
        config, images = self.config, self.recipe.train.images_at_once(self.machine.device_count)
        if self.settings.remat == "auto":
            config = dataclasses.replace(config, remat=needs_remat(config, images, self.machine))
        cases = kernel_cases(config, images) if self.settings.fused_attention else {}
        return ViLMedSAM(config, self.dtype, self.machine.choose_backends(cases, self.dtype))

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        return normalise(batch.image, **IMAGENET) * batch.maps["valid"][..., None], batch.maps.get(
            "attribution"
        )

    def encode(
        self, variables: Tree, batch: Batch, *, train: bool = False, key: jax.Array | None = None
    ) -> Any:
        if "features" in batch.maps:
            return batch.maps["features"]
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
        options = {"rngs": dropout_rngs(key), "method": "decode", "mutable": "batch_stats"}
        logits, state = self.module.apply(
            variables, features, batch.maps.get("attribution"), train=train, **options
        )
        return Output(logits, state["batch_stats"])

    def trainable_mask(self, params: Tree) -> Tree:
        return self.module.trainable_mask(params)

    def explain(
        self, variables: Tree, features: Any, batch: Batch, logits: Float[Array, "b y x"]
    ) -> dict[str, Float[Array, "b _h _w"]]:
        maps = collections.OrderedDict()  # `jit` would sort a plain dictionary.
        attribution = batch.maps.get("attribution")
        if attribution is not None:
            maps["Initial attribution"] = attribution
            maps["Refined attribution"] = refine_by_affinity(features, attribution)
        if self.settings.decoder:
            grid, patch = self.module.config.grid, self.module.config.sam.patch
            region = jax.nn.sigmoid(logits).reshape(-1, grid, patch, grid, patch).mean((2, 4))
            attention = decoder_attention(self.module, variables, features, attribution, region)
            maps["Attention to the prompt"], maps["Attention to the image"] = attention
        return maps

    def remarks(self, cases: Sequence[Case]) -> list[str]:
        asked = {(case.prompts[0], case.model_settings) for case in cases if self.reads_prompt(case)}
        if asked and self.settings.clip == RANDOM_TINY:
            return ["The maps come from a random CLIP, so they carry no meaning of the prompt."]
        remarks = (
            remark_on(
                word, self.attributor.bottleneck(word, own), bool(chosen_values(self.recipe, word, own))
            )
            for word, own in asked
        )
        return sorted(set(filter(None, remarks)))

    def settings_for_word(self, word: str, case: Case) -> dict[str, Any]:
        return self.attributor.bottleneck(word, case.model_settings)._asdict()

    def reads_prompt(self, case: Case) -> bool:
        return self.settings.prompter and case.attribution is None and self.settings.attribution == "m2ib"

    def prepare_prompts(self, prompts: Iterable[str]) -> None:
        self.attributor.prepare_prompts(prompts)

    def batch(self, rows: Rows) -> Batch:
        def for_each_row(fetch: Callable[[Rows, int], np.ndarray]) -> np.ndarray:
            indices = range(len(rows.prompts))
            return np.stack(list(in_threads(functools.partial(fetch, rows), indices, _CONCURRENT_FETCHES)))

        maps = {"valid": rows.arrays["valid"]}
        if self.settings.prompter:
            maps["attribution"] = for_each_row(self._attribution)
        if not self._sam_varies:
            maps["features"] = for_each_row(self._features)
        return Batch(rows.arrays["image"], rows.arrays.get("mask"), maps=maps)

    def example_batch(self, size: int) -> Batch:
        pixels, grid = (size, *[self.settings.image_size] * 2), (size, *[self.config.grid] * 2)
        maps: dict[str, np.ndarray] = {"valid": np.ones(pixels, np.uint8)}
        if self.settings.prompter:
            maps["attribution"] = np.zeros(grid, np.float32)
        if not self._sam_varies:
            maps["features"] = np.zeros((*grid, self.config.sam.output_width), np.float32)
        return Batch(np.zeros((*pixels, 3), np.uint8), np.zeros(pixels, np.uint8), maps=maps)

    def load_base(self, saved: SavedModel | None) -> Tree:
        """SAM's pretrained variables, if it has any."""
        base = SAM.load(self.settings.sam, saved)
        self.config = model_config(self.settings, base.module.config if base else None)
        self.attributor, self._reference = Attributor(self.recipe, saved), base.reference if base else None
        return {"params": {"sam": base.params}} if base else {}

    def load(self, saved: SavedModel | None) -> None:
        pretrained, example = self.load_base(saved), self.inputs(self.example_batch(1))
        self.variables = initial_variables(
            ViLMedSAM(self.config), example, pretrained, self.recipe.seed, saved, apart=["clip"]
        )

    def provenance(self, load_all: bool = False) -> Provenance:
        clip = self.attributor.clip_if_used(load_all)
        references = {"sam": self._reference, "clip": clip.reference if clip else None}
        return Provenance(
            {"resize": "bilinear", **dataclasses.asdict(self.preprocessing), **IMAGENET},
            dataclasses.asdict(self.module.config),
            {key: reference for key, reference in references.items() if reference},
            {"clip": clip.variables["params"]} if clip else {},
            clip.tokenizer.files() if clip else {},
        )

    def outline(self) -> tuple[Tree, Tree]:
        return costs.outline(self)

    def measure(self) -> dict[str, Any]:
        return costs.measure(self)

    def _attribution(self, rows: Rows, row: int) -> Float[np.ndarray, "g g"]:
        if not np.isnan((given := rows.arrays["given_map"][row])[0, 0]):
            return given
        own = rows.model_settings[row] if rows.model_settings else ()
        square_map = self.attributor(rows.arrays["clip_image"][row], rows.prompts[row], own)
        height, width = rows.arrays["shape"][row].tolist()
        box = box_in_square(height, width, len(square_map))
        return 255 * self.preprocessing.map_on_grid(square_map, box, height, width)

    def _features(self, rows: Rows, row: int) -> Float[np.ndarray, "g g c"]:
        with _LOADING:
            sam = self._frozen_sam
        return sam(rows.arrays["image"][row], rows.arrays["valid"][row])

    @functools.cached_property
    def _frozen_sam(self) -> FrozenSam:
        params, encode = self.variables["params"]["sam"], in_precision(self.dtype, self.encode)
        return FrozenSam(self.module, params, self._reference, encode)
