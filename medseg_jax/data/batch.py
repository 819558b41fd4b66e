"""What a model is given."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Num

from medseg_jax.data.case import FolderSettings

Arrays = Mapping[str, np.ndarray]
# In a resized mask, the pixels that `data.ignore` names.
IGNORED = 255


class Batch(struct.PyTreeNode):
    """Images at the model's size, with their prompts. `batch.replace(image=...)` gives a changed copy.

    Attributes:
        image: RGB from 0 to 255; integers until an augmentation changes them.
        mask: The truth, 0 or 1, in training. Pixels that `data.ignore` names are 255.
        text: The prompts' features, for a model that has a text encoder.
        text_mask: False where those are padding.
        tokens: The ids that the features came from.
        maps: Further arrays that cover the image, at any resolution. Augmentation moves them with it.
    """

    image: Num[Array, "b h w 3"] | Any = None
    mask: Num[Array, "b h w"] | Any = None
    text: Float[Array, "b l e"] | Any = None
    text_mask: Bool[Array, "b l"] | Any = None
    tokens: Int[Array, "b l"] | Any = None
    maps: Mapping[str, Num[Array, "b _h _w *c"] | Any] = struct.field(default_factory=dict)


class Rows(NamedTuple):
    """A batch on the host, before a model has added to it. `arrays` are the preprocessing's, stacked."""

    arrays: Arrays
    prompts: Sequence[str]
    model_settings: Sequence[FolderSettings] = ()


def stack(items: Sequence[Arrays]) -> Arrays:
    """The items have one layout. `np.stack` would give up the GIL for each, and queue for it again."""

    def joined(name: str, first: np.ndarray) -> np.ndarray:
        content = bytearray().join(np.ascontiguousarray(item[name], first.dtype).data for item in items)
        return np.frombuffer(content, first.dtype).reshape(len(items), *first.shape)

    return {name: joined(name, first) for name, first in items[0].items()}
