"""What the one loop, evaluator and data path need from a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8
from PIL import Image

from medseg_jax.data.case import Case
from medseg_jax.kernels.cases import Cases
from medseg_nn.kernels import Backends
from medseg_nn.masks import Tree

Arrays = Mapping[str, np.ndarray]
Batch = Mapping[str, Any]


def stack(items: Sequence[Arrays]) -> Arrays:
    """The items have one layout. `np.stack` would give up the GIL for each, and queue for it again."""

    def joined(name: str, first: np.ndarray) -> np.ndarray:
        content = bytearray().join(np.ascontiguousarray(item[name], first.dtype).data for item in items)
        return np.frombuffer(content, first.dtype).reshape(len(items), *first.shape)

    return {name: joined(name, first) for name, first in items[0].items()}


class Machine(NamedTuple):
    """What a model is fitted to: this job's devices, or those of a plan."""

    dtype: np.dtype
    device_count: int
    memory_per_device: int
    choose_backends: Callable[[Cases, np.dtype], Backends]


class Preprocessing(Protocol):
    """Between an image's own size and the model's. Its `repr` keys the prepared data."""

    def layout(self) -> dict[str, tuple[tuple[int, ...], type]]:
        """The shape and type of each of the `inputs`, and of the `target` under the name `mask`."""

    def inputs(self, image: Image.Image, attribution: Image.Image | None) -> Arrays: ...

    def target(self, mask: Bool[np.ndarray, "h w"]) -> UInt8[np.ndarray, "y x"]: ...

    def restore(
        self, logits: Float[np.ndarray, "y x"], height: int, width: int
    ) -> Float[np.ndarray, "h w"]: ...


class Model(Protocol):
    """`encode`, `decode`, `explain`, `augment` and `loss` are pure and run under `jit`; the rest is not."""

    @property
    def preprocessing(self) -> Preprocessing: ...

    @property
    def dtype(self) -> np.dtype:
        """What it computes in."""

    @property
    def variables(self) -> Tree:
        """The `params` and `batch_stats` that `encode` and `decode` start from."""

    def trainable_mask(self) -> Tree: ...

    def sourceless(self) -> Tree:
        """Parameters that no base model supplies, which must be stored even if they are frozen."""

    def description(self) -> dict[str, Any]:
        """What it takes, beside the recipe and the stored parameters, to build this model again."""

    def files(self) -> dict[str, str]:
        """Further files for the model's folder, by name."""

    def reads_prompt(self, case: Case) -> bool: ...

    def remarks(self, cases: Sequence[Case]) -> list[str]:
        """What a reader of scores on these cases should know."""

    def expect(self, prompts: Iterable[str]) -> None:
        """Announce a job's prompts, so that bad ones fail early and all batches get one shape."""

    def batch(self, inputs: Arrays, prompts: Sequence[str]) -> Batch:
        """`inputs` with whatever frozen parts compute from them and from the prompts."""

    def encode(self, variables: Tree, batch: Batch) -> Any:
        """The images' features, which serve any number of prompts."""

    def decode(
        self, variables: Tree, features: Any, batch: Batch, train: bool
    ) -> tuple[Float[Array, "b y x"], Tree]:
        """Logits, and the new `batch_stats`."""

    def explain(
        self, variables: Tree, features: Any, batch: Batch, logits: Float[Array, "b y x"]
    ) -> dict[str, Float[Array, "b _h _w"]]:
        """Maps behind these `logits`, by caption. Each covers what they cover, at any size and scale."""

    def augment(self, key: jax.Array, batch: Batch) -> Batch: ...

    def loss(self, logits: Float[Array, "b y x"], batch: Batch) -> Float[Array, ""]: ...
