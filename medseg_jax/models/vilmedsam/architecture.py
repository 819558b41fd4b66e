"""From Simple-ViLMedSAM's settings to its configuration on a machine."""

from medseg_jax.models.bases import Slot
from medseg_jax.models.model import Machine
from medseg_jax.models.vilmedsam.settings import ViLMedSAMSettings
from medseg_jax.runtime.kernels.cases import GridAttentionCase, KernelCases, images_to_try
from medseg_nn import BertConfig
from vilmedsam_jax import (
    SAM_VIT_B,
    SAM_VIT_H,
    SAM_VIT_L,
    ClipConfig,
    DecoderConfig,
    SamConfig,
    ViLMedSAMConfig,
    VitConfig,
)

SAM_NAMES = {
    SAM_VIT_B: "facebook/sam-vit-base",
    SAM_VIT_L: "facebook/sam-vit-large",
    SAM_VIT_H: "facebook/sam-vit-huge",
}
SAM = Slot("sam", (SamConfig,), {name: config for config, name in SAM_NAMES.items()})
CLIP = Slot("clip", (ClipConfig,), {"microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224": ClipConfig()})
# Saved models that use them rely on these sizes.
_TINY_SAM = SamConfig(
    image_size=64,
    patch=8,
    width=48,
    depth=2,
    heads=2,
    mlp_width=96,
    window=4,
    global_blocks=(1,),
    output_width=64,
)
_TINY_DECODER = DecoderConfig(attention_width=32, heads=2, mlp_width=64)
TINY_CLIP = ClipConfig(
    vision=VitConfig(image_size=64, patch=8, width=32, depth=3, heads=2, mlp_width=64),
    text=BertConfig(vocabulary=4096, width=32, depth=1, heads=2, mlp_width=64, token_types=2),
    embedding_width=16,
)
# About how many values a block keeps for its gradient, for each token and channel.
_KEPT_PER_CHANNEL = 20


def model_config(settings: ViLMedSAMSettings, sam: SamConfig | None) -> ViLMedSAMConfig:
    """Without a `sam`, the random one."""
    return ViLMedSAMConfig(
        sam=sam or _TINY_SAM,
        decoder=DecoderConfig() if sam else _TINY_DECODER,
        interaction=settings.decoder,
        remat=bool(settings.remat),
        **settings.model_dump(include={"image_size", "rank", "prompter", "dropout", "stochastic_depth"}),
    )


def needs_remat(config: ViLMedSAMConfig, images: int, machine: Machine) -> bool:
    """Whether keeping SAM's activations for so many images would take a third of a device's memory."""
    kept = _KEPT_PER_CHANNEL * images * config.grid**2 * config.sam.width * config.sam.depth
    return kept * machine.dtype.itemsize > machine.memory_per_device / 3


def kernel_cases(config: ViLMedSAMConfig, images: int) -> KernelCases:
    sam, decoder, grid = config.sam, config.decoder, config.grid
    images = images_to_try(images, config.image_size)
    windows, heads = images * (-(-grid // sam.window)) ** 2, (sam.heads, sam.width // sam.heads)
    cross = GridAttentionCase(images, grid, decoder.heads, decoder.attention_width // decoder.heads, False)
    return {
        "window_attention": [GridAttentionCase(windows, sam.window, *heads, True)],
        "global_attention": [GridAttentionCase(images, grid, *heads, True)],
        "cross_attention": [cross] if config.interaction else [],
    }
