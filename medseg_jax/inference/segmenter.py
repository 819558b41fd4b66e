"""A model with its weights, as a program meets it."""

import itertools
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax.errors import InvalidRngError
from jaxtyping import Bool, Float

from medseg_jax.config.recipes import override
from medseg_jax.data.batch import Batch
from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import array_to_rgb, is_volume
from medseg_jax.data.formats.intensity import Window, naming, to_8_bits
from medseg_jax.data.formats.pictures import ImageLike, as_picture
from medseg_jax.data.outputs import list_images
from medseg_jax.data.records import (
    Data,
    as_sequence,
    each_of,
    field_of,
    is_one_image,
    is_path,
    is_record,
    prompts_of,
)
from medseg_jax.data.windows import window_for_new_images, with_shared_window
from medseg_jax.errors import UserError
from medseg_jax.inference.predictor import Predictor, Request
from medseg_jax.inference.saving import save_variables
from medseg_jax.models.model import Output
from medseg_jax.runtime.devices import in_precision
from medseg_jax.runtime.failures import user_errors
from medseg_jax.runtime.threads import in_threads
from medseg_jax.storage.files import PathLike, absolute
from medseg_nn.masks import Tree

if TYPE_CHECKING:  # The metrics import SciPy, which predicting does without.
    from medseg_jax.metrics.results import Scores

Prompts = str | Sequence[str] | None
_UNKNOWN_CASE = Case("", epath.Path(), ())
# Two threads would each forget the images that the other gave out.
_FEEDING = threading.Lock()


class Segmenter:
    """What `train`, `load` and `create` return. It predicts, and has the parts for a loop of your own.

    Attributes:
        recipe: Its settings, as in `segmenter.recipe.model.image_size`.
        folder: Where it is saved, if anywhere.
        validation: From `train`, its scores on the validation split, if there was one.

    Example:
        segmenter = medseg_jax.load("runs/demo")
        mask = segmenter.predict("scan.png", "the dark lesion")
    """

    def __init__(
        self,
        predictor: Predictor,
        folder: epath.Path | None = None,
        seen: Mapping[str, list[str]] | None = None,
        digest: str | None = None,
    ) -> None:
        self.predictor, self.model, self.folder, self.digest = predictor, predictor.model, folder, digest
        self.recipe = with_shared_window(self.model.recipe)
        self.seen = dict(seen or {"train": [], "val": []})
        self.validation: Scores | None = None
        self._seen_in_batches, self._shuffles = self.seen, itertools.count()

    def predict(self, image: ImageLike, text: Prompts = None) -> Bool[np.ndarray, "*texts h w"]:
        """The mask of what `text` describes, at the image's own size; for a list of texts, one each.

        `image` is a path, a Pillow image, or a grey or channel-last RGB array. For the path of a NIfTI
        volume, the mask has the shape and the order of axes of the file's own array.

        Example:
            dark, bright = segmenter.predict("scan.png", ["the dark lesion", "the bright lesion"])
        """
        return self.logits(image, text) > 0

    def probabilities(self, image: ImageLike, text: Prompts = None) -> Float[np.ndarray, "*texts h w"]:
        """As `predict`, from 0 to 1."""
        return to_probabilities(self.logits(image, text))

    @user_errors()
    def logits(self, image: ImageLike, text: Prompts = None) -> Float[np.ndarray, "*texts h w"]:
        """As `predict`, before the threshold at 0."""
        prompts, is_single = self._prompts(text)
        if _is_volume(image):
            logits = self._volume_logits(epath.Path(image), prompts)
        else:
            answers = self.predictor.stream([self._request(image, prompts)], self.predictor.batch_size(1))
            logits = np.stack(self.predictor.restore(*next(answers)))
        return logits[0] if is_single else logits

    @user_errors()
    def predict_each(
        self, images: PathLike | Iterable[Any], text: str | Sequence[Prompts] | None = None
    ) -> Iterator[Bool[np.ndarray, "*texts h w"]]:
        """Yield `predict`'s result for each image in turn. They are read in threads and run in batches.

        Args:
            images: Any iterable of images or of records, or a folder, whose files go in order of name.
            text: One prompt for all, or a sequence with an entry for each image. A record brings its own.

        Example:
            areas = [mask.sum() for mask in segmenter.predict_each(scans, "the dark lesion")]
        """
        items = _many_images(images)
        count = len(items) if isinstance(items, Sized) else sys.maxsize
        if text is None or isinstance(text, str):
            texts: Iterable[Any] = itertools.repeat(text)
        else:
            texts = list(as_sequence(text, "`text`"))
            if count not in (len(texts), sys.maxsize):
                raise UserError(
                    f"There are {count} images and {len(texts)} texts. Give one for all, or one each."
                )
            self.model.prepare_prompts(p for own in texts for p in self._prompts(own)[0] if self._reads_text)
        return self._masks(_paired(items, texts), self.predictor.batch_size(count))

    @property
    def module(self) -> Any:
        """The Flax module. `module.apply(variables, *segmenter.inputs(batch))` gives a batch's logits."""
        return self.model.module

    @property
    def variables(self) -> dict[str, Any]:
        """A new copy of all `params` and `batch_stats`, frozen encoders included, to change or donate."""
        with user_errors():
            return jax.tree.map(jnp.array, self.model.provenance(load_all=True).whole(self.model.variables))

    def trainable_mask(self, params: Tree) -> Tree:
        """A tree like `params` that is True at those that `train` would change."""
        return self.model.trainable_mask(params)

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        """The `module`'s positional arguments, such as normalised images and token ids. Pure."""
        return self.model.inputs(batch)

    def apply(
        self, variables: Tree, batch: Batch, *, train: bool = False, key: jax.Array | None = None
    ) -> Output:
        """The forward pass that `train` uses, on the batch's ready text features. Pure; `key` is for dropout.

        Example:
            logits, batch_stats, auxiliary = segmenter.apply(variables, batch, train=True, key=key)
        """
        try:
            return in_precision(self.model.dtype, self.model.apply)(variables, batch, train=train, key=key)
        except InvalidRngError as error:
            raise UserError("This model has dropout, so training needs a key.") from error

    @user_errors()
    def batches(
        self, data: Data, batch_size: int | None = None, *, split: str = "train", epochs: int = 1
    ) -> Iterator[Batch]:
        """Yield batches of NumPy arrays, split and ordered as for `train`, and not augmented.

        Training batches are full, and each call shuffles them anew. Those of `val` and `test` are in order,
        and the last is short.

        Example:
            for batch in segmenter.batches("scans", 8, epochs=10):
                state, metrics = step(state, frozen, batch, key)
        """
        from medseg_jax.inference.feeding import feed  # TFDS and Grain take a second to import.

        with _FEEDING:
            recipe = override(self.recipe, {"train.batch_size": batch_size} if batch_size is not None else {})
            batches, self._seen_in_batches, used = feed(
                self.model, recipe, data, split, epochs, self._seen_in_batches, self._shuffles
            )
            # The first scans that it trains on settle how it reads others.
            if self.window is None and split == "train" and window_for_new_images(used):
                read_as = used.data.model_dump(include={"folders", "window"})
                self.recipe = with_shared_window(override(self.recipe, {"data": read_as}))
        return batches

    @user_errors()
    def save(self, variables: Tree, out: PathLike) -> None:
        """Write a model with these `variables`, shaped as the segmenter's own, into the new folder `out`.

        It records the images that `batches` has given out, so that `evaluate` knows them from new ones.

        Example:
            segmenter.save({"params": params, "batch_stats": batch_stats}, "models/mine")
            medseg_jax.evaluate("models/mine", "scans")
        """
        save_variables(absolute(out), self.model, self.recipe, variables, self._seen_in_batches)

    @property
    def window(self) -> Window | None:
        return window_for_new_images(self.recipe)

    def default_prompt(self, case: Case = _UNKNOWN_CASE) -> str:
        if self.recipe.data.text is None and self.model.reads_prompt(case):
            raise UserError("This model needs a prompt. Say what to segment with `text`.")
        return self.recipe.data.text or ""

    @property
    def _reads_text(self) -> bool:
        return self.model.reads_prompt(_UNKNOWN_CASE)

    def _prompts(self, text: Prompts) -> tuple[Sequence[str], bool]:
        """And whether it is one alone, not a list."""
        if not (prompts := prompts_of(self.default_prompt() if text is None else text, "text")):
            raise UserError("The list of texts is empty.")
        return prompts, text is None or isinstance(text, str)

    def _request(self, image: ImageLike, prompts: Sequence[str], tag: Any = None) -> Request:
        return self.predictor.request(as_picture(image, self.window).image, prompts, tag)

    def _masks(self, pairs: Iterable[tuple[ImageLike, Prompts]], batch_size: int) -> Iterator[np.ndarray]:
        def to_mask(answer: tuple[Request, np.ndarray]) -> np.ndarray:
            masks = np.stack([logits > 0 for logits in self.predictor.restore(*answer)])
            return masks[0] if answer[0].tag else masks

        with user_errors():
            for are_volumes, stretch in itertools.groupby(pairs, lambda pair: _is_volume(pair[0])):
                if are_volumes:  # Each one's slices make batches of their own.
                    yield from itertools.starmap(self.predict, stretch)
                else:
                    requests = in_threads(
                        lambda pair: self._request(pair[0], *self._prompts(pair[1])), stretch
                    )
                    yield from in_threads(to_mask, self.predictor.stream(requests, batch_size))

    def _volume_logits(self, path: epath.Path, prompts: Sequence[str]) -> Float[np.ndarray, "texts *voxels"]:
        from medseg_jax.data.formats.nifti import read_volume

        (values, geometry), predictor = read_volume(path), self.predictor
        with naming(path):
            slices = to_8_bits(values, self.window)
        requests = in_threads(lambda grey: predictor.request(array_to_rgb(grey), prompts), slices)
        logits = np.empty((len(prompts), *slices.shape), np.float32)
        for index, answer in enumerate(predictor.stream(requests, predictor.batch_size(len(slices)))):
            logits[:, index] = predictor.restore(*answer)
        return np.stack([geometry.to_stored(each) for each in logits])


def to_probabilities(logits: Float[np.ndarray, "h w"]) -> Float[np.ndarray, "h w"]:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def _is_volume(image: Any) -> TypeGuard[PathLike]:
    return is_path(image) and is_volume(epath.Path(image))


def _many_images(images: Any) -> Iterable[Any]:
    if is_path(images):
        return list_images([images])
    if is_one_image(images):
        raise UserError("`images` is a single image. Put it in a list, or use predict.")
    return images if isinstance(images, Iterator | list | tuple) else as_sequence(images, "`images`")


def _paired(items: Iterable[Any], texts: Iterable[Any]) -> Iterator[tuple[ImageLike, Prompts]]:
    remaining = iter(texts)
    for item in each_of(items):
        text: Any = next(remaining, ...)
        if text is ...:
            raise UserError("There are more images than texts. Give one for all, or one each.")
        if is_record(item, "image"):
            if text is None:
                text = next(filter(None, prompts_of(field_of(item, "text"), "text")), None)
            item = field_of(item, "image")
        yield item, text
    if isinstance(texts, list) and next(remaining, ...) is not ...:
        raise UserError("There are more texts than images. Give one for all, or one each.")
