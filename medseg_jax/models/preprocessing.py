"""Ways between an image's own size and a model's."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image

from medseg_jax.models.protocol import Arrays


@dataclasses.dataclass(frozen=True)
class Stretch:
    """To a square, whatever the image's proportions."""

    size: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"image": (self.size, self.size, 3), "mask": (self.size, self.size)}

    def inputs(self, image: Image.Image) -> Arrays:
        return {"image": np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC))}

    def target(self, mask: Bool[np.ndarray, "h w"]) -> UInt8[np.ndarray, "y x"]:
        return np.array(
            Image.fromarray(mask).resize((self.size, self.size), Image.Resampling.NEAREST), np.uint8
        )

    def restore(self, logits: Float[np.ndarray, "y x"], height: int, width: int) -> Float[np.ndarray, "h w"]:
        return np.asarray(Image.fromarray(logits).resize((width, height), Image.Resampling.BILINEAR))
