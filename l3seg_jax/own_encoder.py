"""Calling a user's own image encoder, and checking that it fits the decoder."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.errors import ModifyScopeVariableError
from jaxtyping import Array, Float

from l3seg_jax.swin import SwinFeatures

_FIXED_STATISTICS = (
    "The encoder changes its own variables, but they must stay fixed. "
    "Give its batch norms `use_running_average=True`."
)


def feature_maps(
    encoder: nn.Module, images: Float[Array, "b h w 3"]
) -> tuple[Float[Array, "b _y _x _c"], ...]:
    """What the bound `encoder` makes of `images`, finest first."""
    output = _call_with_fixed_statistics(encoder, images)
    if isinstance(output, SwinFeatures):
        return output.stages
    maps = tuple(output) if isinstance(output, Sequence) else (output,)
    shapes: list[tuple[int, ...]] = [getattr(each, "shape", ()) for each in maps]
    if not maps or any(len(shape) != 4 or shape[0] != images.shape[0] for shape in shapes):
        raise ValueError(
            f"The encoder must return a feature map of shape ({images.shape[0]}, height, width, channels), "
            f"or a sequence of them, but returned {jax.tree.map(np.shape, output)}."
        )
    for fine, coarse in itertools.pairwise(shapes):
        # An odd size may be rounded either way.
        if any(abs(fine[axis] - 2 * coarse[axis]) > 1 for axis in (1, 2)):
            raise ValueError(
                "The encoder's feature maps must be channel-last and come finest first, each half the size "
                f"of the one before, but their shapes are {shapes}."
            )
    return maps


def _call_with_fixed_statistics(encoder: nn.Module, images: Float[Array, "b h w 3"]) -> Any:
    def statistics() -> list[Array]:
        return jax.tree.leaves(encoder.variables.get("batch_stats"))

    try:
        inspect.signature(encoder.__call__).bind(images)
    except TypeError as error:
        raise ValueError(f"The encoder is called with the images alone ({error}).") from None
    before = statistics()
    try:
        output = encoder(images)
    except ModifyScopeVariableError as error:
        raise ValueError(_FIXED_STATISTICS) from error
    # In training the collection is mutable for the decoder's sake, so Flax would not object.
    if not encoder.is_initializing() and list(map(id, before)) != list(map(id, statistics())):
        raise ValueError(_FIXED_STATISTICS)
    return output
