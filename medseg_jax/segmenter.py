"""A model on its devices, ready to predict."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from jaxtyping import Bool, Float
from PIL import Image, ImageOps

from medseg_jax import devices
from medseg_jax.data.images import read_image, to_8_bits, to_rgb
from medseg_jax.errors import UserError
from medseg_jax.files import PathLike
from medseg_jax.models.protocol import Arrays, Model, stack
from medseg_jax.models.registry import build_model
from medseg_jax.recipes import override
from medseg_jax.saved_model import SavedModel, read_saved_model
from medseg_jax.settings import Recipe
from medseg_nn.masks import Tree

ImageLike = PathLike | Image.Image | np.ndarray
_OVERRIDABLE = ("data.", "seed", "train.batch_size", "model.precision", "model.vision", "model.text")


class Request(NamedTuple):
    """One preprocessed image with its prompt and own size. `tag` comes back with the result."""

    inputs: Arrays
    prompt: str
    height: int
    width: int
    tag: Any = None


class Segmenter:
    """What `load` returns."""

    def __init__(self, model: Model, recipe: Recipe, variables: Tree | None = None) -> None:
        self.model, self.recipe, self.mesh = model, recipe, devices.data_mesh()
        self.variables = devices.replicate(variables or model.variables, self.mesh)
        self._forward = jax.jit(lambda variables, batch: model.forward(variables, batch, False)[0])

    def predict(self, image: ImageLike, text: str | None = None) -> Bool[np.ndarray, "h w"]:
        """The mask of what `text` describes, at the image's own size.

        `image` is a path, a Pillow image, or a grey or channel-last RGB array.
        """
        return self.logits(image, text) > 0

    def probabilities(self, image: ImageLike, text: str | None = None) -> Float[np.ndarray, "h w"]:
        return to_probabilities(self.logits(image, text))

    def logits(self, image: ImageLike, text: str | None = None) -> Float[np.ndarray, "h w"]:
        request = self.request(_as_rgb(image), self.default_prompt() if text is None else text)
        return next(self.stream([request], self.batch_size(1)))[1]

    def default_prompt(self) -> str:
        if self.recipe.data.text is None and self.model.uses_prompts:
            raise UserError("This model needs a prompt: give a text that says what to segment.")
        return self.recipe.data.text or ""

    def request(self, image: Image.Image, prompt: str, tag: Any = None) -> Request:
        return Request(self.model.preprocessing.inputs(image), prompt, image.height, image.width, tag)

    def batch_size(self, count: int) -> int:
        """For a job of `count` images: one of a few sizes, so that compiled code is reused."""
        size = min(self.recipe.train.batch_size, 1 << (count - 1).bit_length())
        return -(-size // self.mesh.size) * self.mesh.size

    def stream(
        self, requests: Iterable[Request], batch_size: int
    ) -> Iterator[tuple[Request, Float[np.ndarray, "h w"]]]:
        """Each request with its logits at its own size. The devices work one batch ahead of the caller."""
        requests = iter(requests)
        groups = iter(lambda: list(itertools.islice(requests, batch_size)), [])
        launched = ((group, self._launch(group, batch_size)) for group in groups)
        current = next(launched, None)
        while current is not None:
            (group, logits), current = current, next(launched, None)
            for request, result in zip(group, np.asarray(logits), strict=False):
                yield request, self.model.preprocessing.restore(result, request.height, request.width)

    def _launch(self, group: list[Request], batch_size: int) -> jax.Array:
        padded = group + group[-1:] * (batch_size - len(group))
        batch = self.model.batch(stack([r.inputs for r in padded]), [r.prompt for r in padded])
        return self._forward(self.variables, devices.split_batch(batch, self.mesh))


def load(run: PathLike, overrides: Mapping[str, Any] | None = None) -> Segmenter:
    """The best model of a run, or the model in a folder such as `RUN/model-last`.

    `overrides` are the command's `--set`, as in `{"model.vision": "/new/place/of/swin"}`.
    """
    return load_saved(read_saved_model(run), overrides or {})


def load_saved(saved: SavedModel, overrides: Mapping[str, Any]) -> Segmenter:
    recipe = override(
        saved.recipe, {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in overrides.items()}
    )
    if fixed := [key for key in overrides if not key.startswith(_OVERRIDABLE)]:
        raise UserError(f"{fixed[0]} was fixed by training. To change it, train a new run.")
    return Segmenter(build_model(recipe, saved), recipe)


def to_probabilities(logits: Float[np.ndarray, "h w"]) -> Float[np.ndarray, "h w"]:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def _as_rgb(image: ImageLike) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(ImageOps.exif_transpose(image))
    if isinstance(image, str | os.PathLike):
        return read_image(epath.Path(image))
    pixels = np.asarray(image)
    if not pixels.size or (pixels.ndim != 2 and pixels.shape[2:] not in ((1,), (3,), (4,))):
        raise UserError(f"An image array must be height × width or height × width × 3, not {pixels.shape}.")
    pixels = to_8_bits(pixels[..., :3] if pixels.ndim == 3 else pixels)
    return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
