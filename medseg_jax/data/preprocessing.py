"""Between an image's own size and a model's."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Array, Bool, Float, Num, UInt8
from PIL import Image

from medseg_jax.data.batch import Arrays

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def normalise(
    images: Num[Array, "*batch 3"], mean: Sequence[float], std: Sequence[float]
) -> Float[Array, "*batch 3"]:
    """From values of 0 to 255."""
    return (images / np.float32(255) - np.array(mean, np.float32)) / np.array(std, np.float32)


class Preprocessing(Protocol):
    """Its code and attributes key the prepared data."""

    def layout(self) -> dict[str, tuple[tuple[int, ...], type]]:
        """The shape and type of each of the `inputs`, and of the `target` under the name `mask`."""

    def inputs(self, image: Image.Image, attribution: Image.Image | None) -> Arrays: ...

    def target(self, mask: Bool[np.ndarray, "h w"]) -> UInt8[np.ndarray, "y x"]: ...

    def restore(
        self, logits: Float[np.ndarray, "y x"], height: int, width: int
    ) -> Float[np.ndarray, "h w"]: ...


@dataclasses.dataclass(frozen=True)
class Stretch:
    """To a square, whatever the image's proportions."""

    size: int

    def layout(self) -> dict[str, tuple[tuple[int, ...], type]]:
        return {"image": ((self.size, self.size, 3), np.uint8), "mask": ((self.size, self.size), np.uint8)}

    def inputs(self, image: Image.Image, attribution: Image.Image | None) -> Arrays:
        return {"image": np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC))}

    def target(self, mask: Bool[np.ndarray, "h w"]) -> UInt8[np.ndarray, "y x"]:
        return np.array(
            Image.fromarray(mask).resize((self.size, self.size), Image.Resampling.NEAREST), np.uint8
        )

    def restore(self, logits: Float[np.ndarray, "y x"], height: int, width: int) -> Float[np.ndarray, "h w"]:
        return np.asarray(Image.fromarray(logits).resize((width, height), Image.Resampling.BILINEAR))
