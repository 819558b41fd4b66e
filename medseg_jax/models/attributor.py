"""CLIP's attribution maps, computed on demand and cached. CLIP is loaded when a map is first needed."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from conversion import ClipInputs, clip_inputs
from medseg_jax.array_cache import ArrayCache, fingerprint
from medseg_jax.devices import compute_dtype, in_precision
from medseg_jax.errors import UserError
from medseg_jax.models.bases import digest_parameters, load_base
from medseg_jax.models.initial import initial_variables
from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_jax.saved_model import SavedModel
from medseg_jax.settings import Recipe, ViLMedSAMSettings
from medseg_nn import BertConfig
from medseg_nn.masks import Tree
from vilmedsam_jax import Clip, ClipConfig, VitConfig, attention_rollout, m2ib_from_features


class Bottleneck(NamedTuple):
    beta: float
    sigma: float
    layer: int


# The supplement's Table 1, by word, for a CLIP of twelve blocks.
PUBLISHED = {
    "polyp": Bottleneck(0.1, 2, 8),
    "skin melanoma": Bottleneck(0.1, 2, 10),
    "lung": Bottleneck(0.1, 1, 8),
}
_DEFAULT = Bottleneck(0.1, 1, 8)
# Saved models that use it rely on these sizes.
TINY_CLIP = ClipConfig(
    vision=VitConfig(image_size=64, patch=8, width=32, depth=3, heads=2, mlp_width=64),
    text=BertConfig(vocabulary=4096, width=32, depth=1, heads=2, mlp_width=64, token_types=2),
    embedding_width=16,
)
_TINY_INPUTS = ClipInputs(64, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25), TINY_CLIP.text.max_length)
# Raise it whenever the same inputs would give another map.
_CACHE_VERSION = 1
_REMEMBERED_IMAGES = 64
UNSET = (None, None, None)


def resolve_bottleneck(word: str, chosen: Sequence[float | None], depth: int) -> Bottleneck:
    """The `chosen` values, and for the rest the supplement's, for a CLIP of `depth` blocks."""
    usual = PUBLISHED.get(word.strip().lower(), _DEFAULT)
    usual = usual._replace(layer=min(usual.layer * depth // 12, depth - 2))
    beta, sigma, layer = (u if c is None else c for c, u in zip(chosen, usual, strict=True))
    if layer > depth - 2:
        raise UserError(f"model.layer is {layer:.0f}, but with this CLIP it must be at most {depth - 2}.")
    return Bottleneck(float(beta), float(sigma), int(layer))


@dataclasses.dataclass(frozen=True)
class LoadedClip:
    """`record` identifies its base model; a random CLIP has none."""

    module: Clip
    variables: Tree
    inputs: ClipInputs
    tokenizer: PromptTokenizer
    record: dict[str, Any] | None
    maps: ArrayCache


class Attributor:
    """Thread-safe: its cache computes one map at a time."""

    def __init__(self, recipe: Recipe, saved: SavedModel | None = None) -> None:
        self.settings, self._recipe, self._saved = cast(ViLMedSAMSettings, recipe.model), recipe, saved
        self.loaded: LoadedClip | None = None
        self._loading = threading.Lock()
        self._embed = functools.lru_cache(maxsize=4096)(self._embed_uncached)
        self._features: collections.OrderedDict[str, jax.Array] = collections.OrderedDict()

    @property
    def clip(self) -> LoadedClip:
        with self._loading:
            self.loaded = self.loaded or self._load()
        return self.loaded

    def expect(self, prompts: Iterable[str]) -> None:
        for prompt in set(prompts):
            self.clip.tokenizer(prompt)

    def __call__(
        self, square: UInt8[np.ndarray, "y x 3"], prompt: str, own: Sequence[float | None] = UNSET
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

    def bottleneck(self, prompt: str, own: Sequence[float | None] = UNSET) -> Bottleneck:
        return resolve_bottleneck(prompt, self.chosen(prompt, own), self.clip.module.config.vision.depth)

    def chosen(self, prompt: str, own: Sequence[float | None]) -> list[float | None]:
        """The values that the user set. A word that one of the recipe's folders has brings that folder's."""
        folders, settings = self._recipe.data.folders, self.settings
        same_word = [f for f in folders if f.text == prompt or (f.text is None and len(folders) == 1)]
        deciders: list[Any] = [settings, *same_word[:1]]
        sources = [own, *((each.beta, each.sigma, each.layer) for each in deciders)]
        return [
            next((value for value in values if value is not None), None)
            for values in zip(*sources, strict=True)
        ]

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
        if base := load_base("clip", self.settings.clip, saved):
            if not isinstance(base.module, Clip):
                raise UserError(f"model.clip must be a CLIP, and {self.settings.clip} is not.")
            module, params, inputs = base.module.clone(dtype=dtype), base.params, clip_inputs(base.repository)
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
        weights = base.record["sha256"] if base else digest_parameters(params)
        maps = ArrayCache("maps", _CACHE_VERSION, weights, module.config, inputs, dtype)
        variables = jax.device_put({"params": params})
        return LoadedClip(module, variables, inputs, tokenizer, base.record if base else None, maps)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="layer")
def _apply(clip: Clip, method: str, variables: Tree, *arguments: Any, **options: Any) -> Any:
    return in_precision(clip.dtype, clip.apply)(variables, *arguments, **options, method=method)
