"""Architectures. The defaults are the paper's."""

import dataclasses
from typing import Literal

from medseg_nn import Adapter, BertConfig

Projection = Literal["l3", "lora", "frozen", "dense"]


@dataclasses.dataclass(frozen=True)
class SwinConfig:
    """A Swin Transformer. The defaults are Swin-V2-Tiny's.

    `image_size` is the size it was pretrained at, which fixes V2's windows; inputs may have any size.
    """

    version: Literal[1, 2] = 2
    image_size: int = 256
    patch: int = 4
    width: int = 96
    depths: tuple[int, ...] = (2, 2, 6, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    window: int = 8
    pretrained_windows: tuple[int, ...] = ()
    mlp_ratio: float = 4.0
    qkv_bias: bool = True
    epsilon: float = 1e-5


@dataclasses.dataclass(frozen=True)
class L3SegConfig:
    """`projection` switches every projection at once:

    - `l3`, `lora`: that adapter, on the frozen encoder's layers and on the identity in the decoder.
    - `frozen`: a frozen encoder, and ordinary trained layers in the decoder.
    - `dense`: ordinary layers throughout, with the whole image encoder trained.

    Without `fusion` the model has no text encoder and ignores prompts. `remat` recomputes each of
    Swin's blocks in the backward pass, which trades time for memory.
    """

    vision: SwinConfig = dataclasses.field(default_factory=SwinConfig)
    text: BertConfig = dataclasses.field(default_factory=BertConfig)
    projection: Projection = "l3"
    rank: int = 8
    fusion: bool = True
    remat: bool = False

    @property
    def adapter(self) -> Adapter | None:
        if self.projection == "l3" or self.projection == "lora":
            return Adapter(self.projection, self.rank)
        return None
