"""Architectures. The defaults are the paper's."""

import dataclasses
from typing import ClassVar, Literal

from medseg_nn import Adapter, BertConfig
from medseg_nn.dropout import check_rates

Projection = Literal["l3", "lora", "frozen", "dense"]
VitKind = Literal["vit", "dinov2", "dinov2_with_registers"]
# A stored configuration names no class, so each image encoder's refuses the fields of the other's.
_OWN_FIELDS_ONLY = {"extra": "forbid"}


@dataclasses.dataclass(frozen=True)
class SwinConfig:
    """A Swin Transformer. The defaults are Swin-V2-Tiny's.

    `image_size` is the size it was pretrained at, which fixes V2's windows; inputs may have any size.
    """

    __pydantic_config__: ClassVar = _OWN_FIELDS_ONLY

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
class PlainVitConfig:
    """A Vision Transformer that keeps one resolution throughout. The defaults are DINOv2-small's.

    Both kinds of DINOv2 have LayerScale, and the one with `registers` antialiases its positions.
    `image_size` is the size it was pretrained at; its positions are interpolated for any other.
    """

    __pydantic_config__: ClassVar = _OWN_FIELDS_ONLY

    kind: VitKind = "dinov2"
    image_size: int = 518
    patch: int = 14
    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_width: int = 1536
    registers: int = 0
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        if self.registers and self.kind != "dinov2_with_registers":
            raise ValueError(f"Only the kind 'dinov2_with_registers' has registers, not {self.kind!r}.")


@dataclasses.dataclass(frozen=True)
class L3SegConfig:
    """`projection` switches every projection at once:

    - `l3`, `lora`: that adapter, on the frozen encoder's layers and on the identity in the decoder.
    - `frozen`: a frozen encoder, and ordinary trained layers in the decoder.
    - `dense`: ordinary layers throughout, with the whole image encoder trained.

    Without `fusion` the model has no text encoder and ignores prompts. `remat` recomputes each of
    the image encoder's blocks in the backward pass, which trades time for memory.

    `dropout` acts in the decoder, and `stochastic_depth` is the rate of the image encoder's last block.
    Both act only with `train=True`, and then need the RNG stream "dropout".

    An encoder that gives one map, as a plain ViT does, gets a feature pyramid whose finest stage has
    `pyramid_width` channels. The default gives the decoder the widths that it has on Swin-Tiny.
    """

    vision: SwinConfig | PlainVitConfig = dataclasses.field(default_factory=SwinConfig)
    text: BertConfig = dataclasses.field(default_factory=BertConfig)
    projection: Projection = "l3"
    rank: int = 8
    fusion: bool = True
    remat: bool = False
    dropout: float = 0.0
    stochastic_depth: float = 0.0
    pyramid_width: int = 96

    def __post_init__(self) -> None:
        check_rates(dropout=self.dropout, stochastic_depth=self.stochastic_depth)

    @property
    def adapter(self) -> Adapter | None:
        if self.projection == "l3" or self.projection == "lora":
            return Adapter(self.projection, self.rank)
        return None
