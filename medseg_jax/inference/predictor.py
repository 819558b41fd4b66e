"""Forward passes in batches on this process's devices: the one path for predicting, scoring and reports."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from medseg_jax.data.batch import Arrays, Batch, Rows, stack
from medseg_jax.data.case import FolderSettings
from medseg_jax.errors import UserError
from medseg_jax.models.extras import EncoderDecoder, Explains
from medseg_jax.models.model import Model
from medseg_jax.models.precision import cast_frozen_kernels
from medseg_jax.runtime import devices
from medseg_nn.masks import Tree

if TYPE_CHECKING:  # TFDS takes a second to import, and predicting does without it.
    from medseg_jax.data.store import Example

T = TypeVar("T")
Plane = Float[np.ndarray, "_h _w"]


class Request(NamedTuple):
    """One preprocessed image with its prompts and own size. `tag` comes back with the result."""

    inputs: Arrays
    prompts: Sequence[str]
    height: int
    width: int
    tag: Any = None
    model_settings: FolderSettings = ()


class Predictor:
    """Any `variables` must already be on this process's devices."""

    def __init__(self, model: Model, variables: Tree | None = None) -> None:
        self.model, self.mesh = model, devices.local_mesh()
        if variables is None:
            variables = devices.replicate(cast_frozen_kernels(model.variables, model), self.mesh)
        self.variables = variables
        jit = functools.partial(devices.jit_on, self.mesh, model.dtype)
        self.encode: Callable[[Tree, Batch], Any] = lambda *_: None
        if isinstance(model, EncoderDecoder):
            self.encode = jit(model.encode)
            self.decode = jit(
                lambda variables, features, batch: model.decode(variables, features, batch).logits
            )
        else:
            self.decode = jit(lambda variables, _, batch: model.apply(variables, batch).logits)
        self._explain: Callable[..., Any] = (
            jit(model.explain) if isinstance(model, Explains) else lambda *_: {}
        )

    def request(
        self,
        image: Image.Image,
        prompts: Sequence[str],
        tag: Any = None,
        attribution: Image.Image | None = None,
    ) -> Request:
        inputs = self.model.preprocessing.inputs(image, attribution)
        return Request(inputs, prompts, image.height, image.width, tag)

    def batch_size(self, count: int) -> int:
        """For a job of `count` images: one of a few sizes, so that compiled code is reused."""
        per_device, shares = self.model.recipe.train.images_at_once(jax.device_count()), self.mesh.size
        return shares * min(per_device, -(-(1 << (count - 1).bit_length()) // shares))

    def stream(
        self, requests: Iterable[Request], batch_size: int
    ) -> Iterator[tuple[Request, Float[np.ndarray, "t y x"]]]:
        """Each request with its prompts' logits, for `restore`. The devices work one batch ahead."""
        groups = in_groups(requests, batch_size)
        launched = ((group, self.launch(self.batches(group, batch_size))) for group in groups)
        current = next(launched, None)
        while current is not None:
            (group, turns), current = current, next(launched, None)
            yield from collect(group, turns)

    def explain(
        self, requests: Iterable[Request], batch_size: int
    ) -> Iterator[tuple[Plane, dict[str, Plane]]]:
        """For each request's first prompt, the logits and any maps behind them."""
        for group in in_groups(requests, batch_size):
            batch = next(self.batches(group, batch_size))
            features = self.encode(self.variables, batch)
            logits = self.decode(self.variables, features, batch)
            logits, maps = jax.device_get((logits, self._explain(self.variables, features, batch, logits)))
            for row in range(len(group)):
                yield (
                    logits[row],
                    {caption: planes[row].astype(np.float32) for caption, planes in maps.items()},
                )

    def batches(self, group: Sequence[Request], batch_size: int) -> Iterator[Batch]:
        """On the devices: a batch with each request's first prompt, then one with its second, and so on."""
        padded = [*group, *[group[-1]] * (batch_size - len(group))]
        inputs, settings = stack([each.inputs for each in padded]), [each.model_settings for each in padded]
        for turn in range(max(len(request.prompts) for request in group)):
            prompts = [request.prompts[turn % len(request.prompts)] for request in padded]
            yield devices.split_batch(self.model.batch(Rows(inputs, prompts, settings)), self.mesh)

    def launch(self, batches: Iterable[Batch]) -> list[jax.Array]:
        """The logits for each of a group's `batches`, from one encoding. It does not wait for them."""
        features, turns = None, list[jax.Array]()
        for batch in batches:
            if not turns:
                features = self.encode(self.variables, batch)
            turns.append(self.decode(self.variables, features, batch))
        return turns

    def restore(self, request: Request, logits: Float[np.ndarray, "t y x"]) -> list[Float[np.ndarray, "h w"]]:
        return [self.model.preprocessing.restore(each, request.height, request.width) for each in logits]


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def collect(
    group: Sequence[Request], turns: Sequence[jax.Array]
) -> Iterator[tuple[Request, Float[np.ndarray, "t y x"]]]:
    """Each request with its own part of what `launch` gave, on the host."""
    for request, logits in zip(group, np.stack(jax.device_get(turns), axis=1), strict=False):
        if not np.isfinite(logits).all():  # A NaN would pass for background.
            raise UserError(
                "The model's output is not finite, so it gives no mask. If training diverged, train a new "
                "run with a lower train.learning_rate."
            )
        yield request, logits[: len(request.prompts)]


def request_for(example: "Example", prompts: Sequence[str]) -> Request:
    """Its `tag` is the truth: at the model's size, and at the image's."""
    arrays, truth = example.read()
    inputs = {name: array for name, array in arrays.items() if name != "mask"}
    return Request(
        inputs, prompts, truth.height, truth.width, (arrays["mask"], truth), example.case.model_settings
    )
