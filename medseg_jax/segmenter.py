"""A model on its devices, ready to predict."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from etils import epath
from jaxtyping import Bool, Float
from PIL import Image, ImageOps

from medseg_jax import devices
from medseg_jax.data.case import Case
from medseg_jax.data.images import array_to_rgb, is_volume, read_image, to_rgb
from medseg_jax.data.intensity import UNDECIDED, Window, to_8_bits
from medseg_jax.data.tables import clean_prompt
from medseg_jax.data.threads import in_threads
from medseg_jax.errors import UserError
from medseg_jax.files import PathLike
from medseg_jax.models.precision import compact
from medseg_jax.models.protocol import Arrays, Batch, Model, stack
from medseg_jax.models.registry import build_model
from medseg_jax.process import configure_for_python
from medseg_jax.recipes import override
from medseg_jax.saved_model import SavedModel, read_saved_model
from medseg_jax.settings import Recipe
from medseg_nn.masks import Tree

T = TypeVar("T")
ImageLike = PathLike | Image.Image | np.ndarray
Prompts = str | Sequence[str] | None
_UNKNOWN_CASE = Case("", epath.Path(), ())


class Request(NamedTuple):
    """One preprocessed image with its prompts and own size. `tag` comes back with the result."""

    inputs: Arrays
    prompts: Sequence[str]
    height: int
    width: int
    tag: Any = None


class Segmenter:
    """What `load` returns. It uses this process's devices only, where any `variables` must already be."""

    def __init__(self, model: Model, recipe: Recipe, variables: Tree | None = None) -> None:
        self.model, self.recipe, self.mesh = model, _with_shared_window(recipe), devices.local_mesh()
        if variables is None:
            variables = devices.replicate(compact(model.variables, model), self.mesh)
        self.variables = variables
        self.encode = devices.jit_on(self.mesh, model.dtype, model.encode)
        self.decode = devices.jit_on(self.mesh, model.dtype, self._logits_of)

    @property
    def window(self) -> Window | None:
        """For images deeper than 8 bits, as in training."""
        data = self.recipe.data
        return UNDECIDED if {f.window for f in data.folders} - {None, data.window} else data.window

    def predict(self, image: ImageLike, text: Prompts = None) -> Bool[np.ndarray, "*texts h w"]:
        """The mask of what `text` describes, at the image's own size; for a list of texts, one each.

        `image` is a path, a Pillow image, or a grey or channel-last RGB array. For the path of a NIfTI
        volume, the mask has the shape and the order of axes of the file's own array.
        """
        return self.logits(image, text) > 0

    def probabilities(self, image: ImageLike, text: Prompts = None) -> Float[np.ndarray, "*texts h w"]:
        return to_probabilities(self.logits(image, text))

    def logits(self, image: ImageLike, text: Prompts = None) -> Float[np.ndarray, "*texts h w"]:
        if text is None or isinstance(text, str):
            return self.logits(image, [self.default_prompt() if text is None else text])[0]
        if not text:
            raise UserError("The list of texts is empty.")
        text = [clean_prompt(prompt, "text") for prompt in text]
        if isinstance(image, str | os.PathLike) and is_volume(epath.Path(image)):
            return self._volume_logits(epath.Path(image), text)
        request = self.request(_as_rgb(image, self.window), text)
        return np.stack(next(self.stream([request], self.batch_size(1)))[1])

    def default_prompt(self, case: Case = _UNKNOWN_CASE) -> str:
        if self.recipe.data.text is None and self.model.reads_prompt(case):
            raise UserError(
                "This model needs a prompt. Say what to segment with --text, or with `text` in Python."
            )
        return self.recipe.data.text or ""

    def request(
        self,
        image: Image.Image,
        prompts: Sequence[str],
        tag: Any = None,
        attribution: Image.Image | None = None,
    ) -> Request:
        return Request(
            self.model.preprocessing.inputs(image, attribution), prompts, image.height, image.width, tag
        )

    def batch_size(self, count: int) -> int:
        """For a job of `count` images: one of a few sizes, so that compiled code is reused."""
        per_device, shares = self.recipe.train.images_at_once(jax.device_count()), self.mesh.size
        return shares * min(per_device, -(-(1 << (count - 1).bit_length()) // shares))

    def stream(
        self, requests: Iterable[Request], batch_size: int
    ) -> Iterator[tuple[Request, list[Float[np.ndarray, "h w"]]]]:
        """Each request with its prompts' logits, at its own size."""
        for request, logits in self.stream_at_model_size(requests, batch_size):
            yield request, self.restore(request, logits)

    def stream_at_model_size(
        self, requests: Iterable[Request], batch_size: int
    ) -> Iterator[tuple[Request, Float[np.ndarray, "t y x"]]]:
        """For callers that `restore` in threads of their own. The devices work one batch ahead."""
        groups = in_groups(requests, batch_size)
        launched = ((group, self.launch(self.batches(group, batch_size))) for group in groups)
        current = next(launched, None)
        while current is not None:
            (group, turns), current = current, next(launched, None)
            yield from collect(group, turns)

    def batches(self, group: Sequence[Request], batch_size: int) -> Iterator[Batch]:
        """On the devices: a batch with each request's first prompt, then one with its second, and so on."""
        padded = [*group, *[group[-1]] * (batch_size - len(group))]
        inputs = stack([request.inputs for request in padded])
        for turn in range(max(len(request.prompts) for request in group)):
            prompts = [request.prompts[turn % len(request.prompts)] for request in padded]
            yield devices.split_batch(self.model.batch(inputs, prompts), self.mesh)

    def launch(self, batches: Iterable[Batch]) -> list[jax.Array]:
        """The logits for each of a group's `batches`, from one encoding. It does not wait for them."""
        features, turns = None, []
        for batch in batches:
            if features is None:
                features = self.encode(self.variables, batch)
            turns.append(self.decode(self.variables, features, batch))
        return turns

    def restore(self, request: Request, logits: Float[np.ndarray, "t y x"]) -> list[Float[np.ndarray, "h w"]]:
        return [self.model.preprocessing.restore(each, request.height, request.width) for each in logits]

    def _volume_logits(self, path: epath.Path, prompts: Sequence[str]) -> Float[np.ndarray, "texts *voxels"]:
        from medseg_jax.data.nifti import read_volume

        values, geometry = read_volume(path)
        slices = to_8_bits(values, self.window)
        requests = in_threads(lambda grey: self.request(array_to_rgb(grey), prompts), slices)
        logits = np.empty((len(prompts), *slices.shape), np.float32)
        for index, (_, own) in enumerate(self.stream(requests, self.batch_size(len(slices)))):
            logits[:, index] = own
        return np.stack([geometry.to_stored(each) for each in logits])

    def _logits_of(self, variables: Tree, features: Any, batch: Batch) -> jax.Array:
        return self.model.decode(variables, features, batch, False)[0]


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def collect(
    group: Sequence[Request], turns: Sequence[jax.Array]
) -> Iterator[tuple[Request, Float[np.ndarray, "t y x"]]]:
    """Each request with its own part of what `launch` gave, on the host."""
    for request, logits in zip(group, np.stack(jax.device_get(turns), axis=1), strict=False):
        yield request, logits[: len(request.prompts)]


def load(run: PathLike, overrides: Mapping[str, Any] | None = None) -> Segmenter:
    """The best model of a run, or the model in a folder such as `RUN/model-last`.

    `overrides` are the command's `--set`, as in `{"model.vision": "/new/place/of/swin"}`.
    """
    configure_for_python()
    return load_saved(read_saved_model(run), overrides or {})


def load_saved(saved: SavedModel, overrides: Mapping[str, Any]) -> Segmenter:
    recipe = override(
        saved.recipe, {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in overrides.items()}
    )
    if "data.window" in overrides and "data.folders" not in overrides:
        recipe = override(
            recipe, {"data.folders": [f.model_dump() | {"window": None} for f in recipe.data.folders]}
        )
    free = {"seed", "train.batch_size", "train.micro_batch_size"}
    free |= {f"model.{key}" for key in recipe.model.BASES + recipe.model.ADJUSTABLE}
    if fixed := [key for key in overrides if key not in free and not key.startswith("data.")]:
        raise UserError(f"{fixed[0]} was fixed by training. To change it, train a new run.")
    return Segmenter(build_model(recipe, saved), recipe)


def to_probabilities(logits: Float[np.ndarray, "h w"]) -> Float[np.ndarray, "h w"]:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def _with_shared_window(recipe: Recipe) -> Recipe:
    """A window that all the training folders had holds for other data too."""
    windows = {folder.window or recipe.data.window for folder in recipe.data.folders}
    shared = windows.pop() if len(windows) == 1 else recipe.data.window
    return recipe if shared == recipe.data.window else override(recipe, {"data.window": shared})


def _as_rgb(image: ImageLike, window: Window | None) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(ImageOps.exif_transpose(image), window)
    if isinstance(image, str | os.PathLike):
        return read_image(epath.Path(image), window)
    return array_to_rgb(np.asarray(image), window)
