"""CLIP's attribution maps, computed on demand and cached. CLIP is loaded when a map is first needed."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Iterable
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from conversion import ClipInputs, clip_inputs
from medseg_jax.config.settings import Recipe
from medseg_jax.data.case import FolderSettings
from medseg_jax.models.bases import weights_digest
from medseg_jax.models.initial import initial_variables
from medseg_jax.models.saved import BaseReference, SavedModel
from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_jax.models.vilmedsam.architecture import CLIP, TINY_CLIP
from medseg_jax.models.vilmedsam.bottleneck import Bottleneck, chosen_values, resolve_bottleneck
from medseg_jax.models.vilmedsam.settings import ViLMedSAMSettings
from medseg_jax.runtime.devices import compute_dtype, in_precision
from medseg_jax.storage.array_cache import ArrayCache
from medseg_jax.storage.code import source_fingerprint
from medseg_jax.storage.hashes import fingerprint
from medseg_nn.masks import Tree
from vilmedsam_jax import Clip, attention_rollout, m2ib_from_features

_TINY_INPUTS = ClipInputs(64, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25), TINY_CLIP.text.max_length)
_MAP_CODE = source_fingerprint("medseg_jax.models.vilmedsam", "medseg_nn", "vilmedsam_jax"), jax.__version__
_REMEMBERED_IMAGES = 64


@dataclasses.dataclass(frozen=True)
class LoadedClip:
    """A random CLIP has no `reference` to a base."""

    module: Clip
    variables: Tree
    inputs: ClipInputs
    tokenizer: PromptTokenizer
    reference: BaseReference | None
    maps: ArrayCache


class Attributor:
    """Thread-safe: its cache computes one map at a time."""

    def __init__(self, recipe: Recipe, saved: SavedModel | None = None) -> None:
        self.settings, self._recipe, self._saved = cast(ViLMedSAMSettings, recipe.model), recipe, saved
        self._loaded: LoadedClip | None = None
        self._loading = threading.Lock()
        self._embed = functools.lru_cache(maxsize=4096)(self._embed_uncached)
        self._features: collections.OrderedDict[str, jax.Array] = collections.OrderedDict()

    def clip_if_used(self, load_all: bool) -> LoadedClip | None:
        """If anything has needed it, or a saved model holds weights of it that must not be lost.

        With `load_all`, it is left out only where there is no prompter or training did without it.
        """
        if self._saved is None:
            is_needed = load_all and self.settings.prompter
        else:
            is_base = "clip" in self._saved.description["bases"]
            is_needed = "clip" in self._saved.variables["params"] or (load_all and is_base)
        return self.clip if is_needed else self._loaded

    @property
    def clip(self) -> LoadedClip:
        with self._loading:
            self._loaded = self._loaded or self._load()
        return self._loaded

    def prepare_prompts(self, prompts: Iterable[str]) -> None:
        for prompt in set(prompts):
            self.clip.tokenizer(prompt)

    def __call__(
        self, square: UInt8[np.ndarray, "y x 3"], prompt: str, own: FolderSettings = ()
    ) -> Float[np.ndarray, "s s"]:
        """The map, from 0 to 1, of an image's `clip_square`. `own` has any β, σ and ℓ of its folder."""
        inputs: tuple[object, ...]
        if self.settings.attribution == "rollout":
            inputs, compute = (square,), functools.partial(self._rollout, square)
        else:
            bottleneck = self.bottleneck(prompt, own)
            inputs = (square, self.clip.tokenizer(prompt), bottleneck, self._recipe.seed)
            compute = functools.partial(self._m2ib, square, prompt, bottleneck)
        # Rounded as it is stored, so that a result does not depend on what the cache held.
        return self.clip.maps.get(inputs, lambda: np.asarray(compute()[0], np.float16)).astype(np.float32)

    def bottleneck(self, prompt: str, own: FolderSettings = ()) -> Bottleneck:
        chosen = chosen_values(self._recipe, prompt, own)
        return resolve_bottleneck(prompt, chosen, self.clip.module.config.vision.depth)

    def _m2ib(self, square: np.ndarray, prompt: str, bottleneck: Bottleneck) -> jax.Array:
        """One image at a time, so that no map depends on its batch in even the last bit."""
        clip, image = self.clip, fingerprint(square, bottleneck.layer)
        if image not in self._features:
            self._features[image] = _apply(
                clip.module, "features_at", clip.variables, self._pixels(square), layer=bottleneck.layer
            )
            if len(self._features) > _REMEMBERED_IMAGES:
                self._features.popitem(last=False)
        noise_seed = int(fingerprint(self._recipe.seed, square, clip.tokenizer(prompt))[:7], 16)
        keys = jax.random.key(noise_seed)[None]
        features, text = self._features[image], self._embed(prompt)
        return in_precision(clip.module.dtype, m2ib_from_features)(
            clip.module, clip.variables, features, text, keys=keys, **bottleneck._asdict()
        )

    def _rollout(self, square: np.ndarray) -> jax.Array:
        module, variables = self.clip.module, self.clip.variables
        return in_precision(module.dtype, attention_rollout)(module, variables, self._pixels(square))

    def _embed_uncached(self, prompt: str) -> jax.Array:
        ids = self.clip.tokenizer(prompt)
        length = self.clip.tokenizer.bucket(len(ids))
        padded, mask = np.pad(np.array(ids, np.int32), (0, length - len(ids))), np.arange(length) < len(ids)
        return _apply(self.clip.module, "encode_text", self.clip.variables, padded[None], mask[None])

    def _pixels(self, square: UInt8[np.ndarray, "y x 3"]) -> Float[np.ndarray, "1 s s 3"]:
        inputs = self.clip.inputs
        resized = Image.fromarray(square).resize((inputs.image_size,) * 2, Image.Resampling.BICUBIC)
        return ((np.asarray(resized)[None] / 255 - inputs.mean) / inputs.deviation).astype(np.float32)

    def _load(self) -> LoadedClip:
        dtype, saved = compute_dtype(self.settings.precision), self._saved
        if base := CLIP.load(self.settings.clip, saved):
            module, params = cast(Clip, base.module).clone(dtype=dtype), base.params
            inputs = clip_inputs(base.repository)
        else:
            module, inputs = Clip(TINY_CLIP, dtype), _TINY_INPUTS
            example = (
                np.zeros((1, inputs.image_size, inputs.image_size, 3), np.float32),
                np.zeros((1, 1), int),
            )
            stored = saved.variables["params"].get("clip") if saved else None
            params = stored or initial_variables(module, example, {}, 0, None)["params"]

        text = module.config.text
        tokenizer = PromptTokenizer.of(
            base, saved, text.vocabulary, min(inputs.context_length, text.max_length)
        )
        reference = base.reference if base else None
        maps = ArrayCache("maps", _MAP_CODE, weights_digest(reference, params), module.config, inputs, dtype)
        variables = jax.device_put({"params": params})
        return LoadedClip(module, variables, inputs, tokenizer, reference, maps)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="layer")
def _apply(clip: Clip, method: str, variables: Tree, *arguments: Any, **options: Any) -> Any:
    return in_precision(clip.dtype, clip.apply)(variables, *arguments, **options, method=method)
