"""What the one loop, evaluator and data path need from a model. `extras.py` has what is optional."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Bool, Float

from medseg_jax.config.settings import ModelSettings, Recipe
from medseg_jax.data.augmentation import Augmentation
from medseg_jax.data.batch import Arrays, Batch, Rows
from medseg_jax.data.case import Case
from medseg_jax.data.preprocessing import IMAGENET, Preprocessing, Stretch, normalise
from medseg_jax.errors import UserError
from medseg_jax.models.initial import differing_paths, initial_variables, shapes_of_variables, train_argument
from medseg_jax.models.saved import Provenance, SavedModel
from medseg_jax.runtime.kernels.cases import KernelCases
from medseg_nn.kernels import Backends
from medseg_nn.masks import Tree, merge


class Machine(NamedTuple):
    """What a model is fitted to: this job's devices, or those of a plan."""

    dtype: np.dtype
    device_count: int
    memory_per_device: int
    choose_backends: Callable[[KernelCases, np.dtype], Backends]


class Output(NamedTuple):
    """Logits, the new batch statistics, and scalars that are added to the loss and logged by name."""

    logits: Float[Array, "b h w"]
    batch_stats: Tree = FrozenDict()
    auxiliary: Mapping[str, Float[Array, ""]] = FrozenDict()


class Model(abc.ABC):
    """A Flax module, and how it meets a batch. A subclass needs only `make_module`.

    `inputs`, `apply` and `trainable_mask` are pure, and run under `jit`. The rest runs on the host.

    Attributes:
        settings: The recipe's `model` section, an instance of `Settings`.
        dtype: What to compute in. Parameters stay float32.
        variables: The `params` and `batch_stats` that `apply` starts from.

    Example:
        @medseg_jax.register_model("one-layer")
        class OneLayer(medseg_jax.Model):
            def make_module(self):
                return flax.linen.Conv(1, (5, 5))
    """

    Settings: ClassVar[type[ModelSettings]] = ModelSettings
    # The defaults of training that are particular to a paper.
    SQUARED_DICE: ClassVar[bool] = False
    augmentation: Augmentation | None = None

    def __init__(self, recipe: Recipe, machine: Machine) -> None:
        self.recipe, self.machine, self.dtype = recipe, machine, machine.dtype
        self.settings: Any = recipe.model
        self.variables: Tree = {}

    @abc.abstractmethod
    def make_module(self) -> nn.Module:
        """It maps `inputs` to logits at the images' size. It may take `train`, and `sow` into `losses`."""

    @functools.cached_property
    def module(self) -> Any:
        return self.make_module()

    @functools.cached_property
    def preprocessing(self) -> Preprocessing:
        return Stretch(self.settings.image_size)

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        """The module's arguments: normalised images, and any text features with their mask."""
        text = () if batch.text is None else (batch.text, batch.text_mask)
        return normalise(batch.image, **IMAGENET), *text

    def apply(
        self, variables: Tree, batch: Batch, *, train: bool = False, key: jax.Array | None = None
    ) -> Output:
        """`key` seeds the RNG stream `dropout`."""
        logits, state = self.module.apply(
            variables,
            *self.inputs(batch),
            **train_argument(self.module, train),
            rngs=dropout_rngs(key),
            mutable=["batch_stats", "losses"],
        )
        return output_of(logits, state, batch.image.shape[:3])

    def trainable_mask(self, params: Tree) -> Tree:
        """A tree like `params` that is True where they train."""
        return jax.tree.map(lambda _: True, params)

    def encode_text(
        self, prompts: Sequence[str]
    ) -> tuple[Float[np.ndarray, "b l e"] | None, Bool[np.ndarray, "b l"] | None]:
        """A batch's `text` and `text_mask`, of one length for all batches. By default prompts are ignored."""
        return None, None

    def reads_prompt(self, case: Case) -> bool:
        return type(self).encode_text is not Model.encode_text

    def prepare_prompts(self, prompts: Iterable[str]) -> None:  # noqa: B027
        """Gets a job's prompts beforehand, so that bad ones fail early and all batches get one shape."""

    def batch(self, rows: Rows) -> Batch:
        """The preprocessed `rows`, with whatever frozen parts compute from them."""
        maps = {name: array for name, array in rows.arrays.items() if name not in ("image", "mask")}
        return Batch(
            rows.arrays["image"], rows.arrays.get("mask"), *self.encode_text(rows.prompts), maps=maps
        )

    def example_batch(self, size: int) -> Batch:
        """Zeros, in the shapes of a training batch."""
        arrays: Arrays = {
            name: np.zeros((size, *shape), kind)
            for name, (shape, kind) in self.preprocessing.layout().items()
        }
        return self.batch(Rows(arrays, [""] * size))

    def pretrained(self) -> Tree:
        """Variables to start from, in place of drawn ones. They may be a part; a saved model holds them."""
        return {}

    def load(self, saved: SavedModel | None) -> None:
        """Set `variables`: those of `saved`, or else new ones."""
        example = self.inputs(self.example_batch(1))
        if given := {} if saved else jax.device_get(self.pretrained()):
            shapes = shapes_of_variables(self.module, example)
            if strange := differing_paths(merge(shapes, given), shapes):
                raise UserError(f"The module has no variable like the pretrained {strange[0]}.")
        self.variables = initial_variables(self.module, example, given, self.recipe.seed, saved)

    def provenance(self, load_all: bool = False) -> Provenance:
        """What a saved model needs beside its recipe and `variables`. `load_all` includes lazy parts."""
        return Provenance(preprocessing={"size": self.settings.image_size})


def dropout_rngs(key: jax.Array | None) -> dict[str, jax.Array]:
    return {} if key is None else {"dropout": key}


def output_of(logits: Any, state: Tree, shape: tuple[int, ...]) -> Output:
    """From what Flax's `apply` returns. The logits may have a last axis of one."""
    if getattr(logits, "shape", None) not in (shape, (*shape, 1)):
        raise UserError(
            f"The module must return logits of shape {shape}, not {jax.tree.map(np.shape, logits)}."
        )
    sown = flatten_dict(state.get("losses", {}), sep="/")
    auxiliary = {
        name: jnp.array([jnp.mean(term) for term in jax.tree.leaves(terms)]).sum()
        for name, terms in sown.items()
    }
    return Output(logits.reshape(shape).astype(jnp.float32), state.get("batch_stats", {}), auxiliary)
