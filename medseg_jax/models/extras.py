"""What a model may offer beyond `Model`. The application uses each where it finds the methods."""

import abc
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import jax
from jaxtyping import Array, Float

from medseg_jax.data.batch import Batch
from medseg_jax.data.case import Case
from medseg_jax.models.model import Model, Output
from medseg_nn.masks import Tree


class EncoderDecoder(Model):
    """A model in two halves, so that one encoding of an image serves any number of prompts."""

    @abc.abstractmethod
    def encode(
        self, variables: Tree, batch: Batch, *, train: bool = False, key: jax.Array | None = None
    ) -> Any:
        """The images' features."""

    @abc.abstractmethod
    def decode(
        self,
        variables: Tree,
        features: Any,
        batch: Batch,
        *,
        train: bool = False,
        key: jax.Array | None = None,
    ) -> Output: ...

    def apply(
        self, variables: Tree, batch: Batch, *, train: bool = False, key: jax.Array | None = None
    ) -> Output:
        # Flax folds each layer's path into the key, so the halves draw independently.
        features = self.encode(variables, batch, train=train, key=key)
        return self.decode(variables, features, batch, train=train, key=key)


@runtime_checkable
class Explains(Protocol):
    def explain(
        self, variables: Tree, features: Any, batch: Batch, logits: Float[Array, "b y x"]
    ) -> dict[str, Float[Array, "b _h _w"]]:
        """Maps for the report, by caption, at any size. Pure. `features` are `encode`'s, or None."""


@runtime_checkable
class Remarks(Protocol):
    def remarks(self, cases: Sequence[Case]) -> list[str]:
        """What a reader of scores on these cases should know."""


@runtime_checkable
class TunedByWord(Protocol):
    def settings_for_word(self, word: str, case: Case) -> dict[str, Any]:
        """The folder's keys that `word` selects, which a study holds while it changes the prompt."""


@runtime_checkable
class HasFrozenEncoders(Protocol):
    """A model with encoders that run outside `apply`, once for each prompt or image."""

    def measure(self) -> dict[str, Any]:
        """What `medseg info` shows: its parameters and multiply-adds, theirs included. Loads no weights."""

    def outline(self) -> tuple[Tree, Tree]:
        """The shapes of `variables`, and of what those encoders keep on a device."""
