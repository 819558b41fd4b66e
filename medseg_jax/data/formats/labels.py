"""A mask's labels as integers: a value or a grey is itself, and any other colour is packed above them."""

import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int, Shaped
from PIL import ImageColor

from medseg_jax.errors import UserError

BACKGROUND, WHITE = 0, 255
# Labels below this number classes. Those above it were chosen to be seen.
VISIBLE = 32
_COLOUR = 1 << 30
_NUMBERS = re.compile(r"(-?\d{1,10})|(\d{1,5})-(\d{1,5})")
_SHOWN = 8


@functools.lru_cache(64)
def parse_labels(text: str | None, key: str = "data.label") -> frozenset[int]:
    """From numbers, ranges such as 1-9 and colours, with commas between them."""
    if text is None or (key == "data.ignore" and text.lower() == "none"):
        return frozenset()
    parts = [_parse(part.strip()) for part in re.split(r",(?![^(]*\))", text)]
    if not all(parts) or len(set(parts)) < len(parts):
        raise UserError(
            f"{key} is {text!r}. Give pixel values such as 2, 1,3 or 1-9, each once, or colours such as "
            "#0000ff."
        )
    return frozenset().union(*parts)


def _parse(text: str) -> range:
    if numbers := _NUMBERS.fullmatch(text):
        return range(int(numbers[1] or numbers[2]), int(numbers[1] or numbers[3]) + 1)
    try:
        # The green of masks is what the web calls lime.
        label = label_of(ImageColor.getrgb("lime" if text.lower() == "green" else text)[:3])
    except ValueError:
        return range(0)
    return range(label, label + 1)


def pack(channels: Int[np.ndarray, "c *shape"]) -> Int[np.ndarray, "*shape"]:
    """From one channel, or from red, green and blue of 8 bits."""
    grey = (channels == channels[0]).all(0)
    if grey.all():
        return channels[0]
    red, green, blue = channels.astype(np.int32)
    return np.where(grey, red, _COLOUR | red << 16 | green << 8 | blue)


def unpack(labels: Int[np.ndarray, "*shape"], coloured: bool) -> Int[np.ndarray, "c *shape"]:
    if not coloured:
        return labels[None]
    grey = labels < _COLOUR
    return np.stack([np.where(grey, labels, labels >> shift & 255) for shift in (16, 8, 0)])


def label_of(channels: Sequence[int] | Int[np.ndarray, "c"]) -> int:
    return int(pack(np.asarray(channels)[:, None])[0])


def is_colour(label: int) -> bool:
    return label >> 24 == _COLOUR >> 24


def distinct(values: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "n"]:
    # Every value starts a run somewhere, and masks have few runs.
    flat = values.ravel("K")
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1]))


def written(labels: Iterable[int]) -> str:
    """As `parse_labels` reads them. Many numbers become the range that holds them."""
    ordered = sorted(labels)
    names = [f"#{label - _COLOUR:06x}" if is_colour(label) else str(label) for label in ordered]
    if len(names) > _SHOWN and ordered[0] >= 0 and not is_colour(ordered[-1]):
        return f"{names[0]}-{names[-1]}"
    return ",".join(names[:_SHOWN] + ["…"] * (len(names) > _SHOWN))
