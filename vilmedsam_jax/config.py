"""Architectures. The defaults are the paper's."""

import dataclasses
from typing import Literal

from medseg_nn import Adapter, BertConfig
from medseg_nn.dropout import check_rates


@dataclasses.dataclass(frozen=True)
class SamConfig:
    """SAM's image encoder. The defaults are ViT-H's.

    `image_size` is the size it was pretrained at; its positions are interpolated for any other.
    """

    image_size: int = 1024
    patch: int = 16
    width: int = 1280
    depth: int = 32
    heads: int = 16
    mlp_width: int = 5120
    window: int = 14
    global_blocks: tuple[int, ...] = (7, 15, 23, 31)
    output_width: int = 256
    epsilon: float = 1e-6


SAM_VIT_B = SamConfig(width=768, depth=12, heads=12, mlp_width=3072, global_blocks=(2, 5, 8, 11))
SAM_VIT_L = SamConfig(width=1024, depth=24, heads=16, mlp_width=4096, global_blocks=(5, 11, 17, 23))
SAM_VIT_H = SamConfig()


@dataclasses.dataclass(frozen=True)
class VitConfig:
    """A CLIP's vision tower. The defaults are BiomedCLIP's ViT-B/16."""

    image_size: int = 224
    patch: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    mlp_width: int = 3072
    epsilon: float = 1e-6


@dataclasses.dataclass(frozen=True)
class ClipConfig:
    """The defaults are BiomedCLIP's. `text` gives the sizes of either `kind` of text tower:

    - `biomed`: BERT, read at its first token. The vision tower's patch embedding has a bias.
    - `openai`: a causal transformer, read at the vocabulary's last id unless `end_token` names another.
      The vision tower has a norm before its blocks.
    """

    kind: Literal["biomed", "openai"] = "biomed"
    vision: VitConfig = dataclasses.field(default_factory=VitConfig)
    text: BertConfig = dataclasses.field(default=BertConfig(vocabulary=30_522, depth=12, token_types=2))
    embedding_width: int = 512
    activation: Literal["gelu", "quick_gelu"] = "gelu"
    end_token: int | None = None


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The convolutions' widths follow SAM's `output_width`: a half, a quarter and an eighth of it."""

    attention_width: int = 128
    heads: int = 8
    mlp_width: int = 2048


@dataclasses.dataclass(frozen=True)
class ViLMedSAMConfig:
    """The switches are the supplement's ablations:

    - A `rank` of 0 leaves SAM without LoRA, and so wholly frozen.
    - Without the `prompter` the map is constant, and the one passed in is ignored.
    - Without `interaction` the decoder only upscales the sum of the features and the embedded map.

    `remat` recomputes each of SAM's blocks in the backward pass, which trades time for memory.

    `dropout` acts on the decoder's residual branches, and `stochastic_depth` is the rate of SAM's last
    block. Both act only with `train=True`, and then need the RNG stream "dropout".
    """

    sam: SamConfig = dataclasses.field(default_factory=SamConfig)
    decoder: DecoderConfig = dataclasses.field(default_factory=DecoderConfig)
    image_size: int = 1024
    rank: int = 4
    prompter: bool = True
    interaction: bool = True
    remat: bool = False
    dropout: float = 0.0
    stochastic_depth: float = 0.0

    def __post_init__(self) -> None:
        check_rates(dropout=self.dropout, stochastic_depth=self.stochastic_depth)
        if self.image_size <= 0 or self.image_size % self.sam.patch:
            raise ValueError(f"image_size must be a multiple of {self.sam.patch}, not {self.image_size}.")

    @property
    def adapter(self) -> Adapter | None:
        return Adapter("lora", self.rank) if self.rank else None

    @property
    def grid(self) -> int:
        """The side of SAM's features, and of the maps."""
        return self.image_size // self.sam.patch
