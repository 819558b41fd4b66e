"""The names of L³Seg's parameters in its PyTorch twin. Up-blocks have MONAI's names."""

from conversion.families import FAMILIES
from conversion.families.bert import BERT, DISTILBERT
from conversion.families.swin import SWIN, SWIN_V2
from conversion.name_table import BATCH_COUNTS, TRANSPOSED_CONV_AXES, NameTable, Rule
from l3seg_jax import L3SegConfig, PlainVitConfig

UP_BLOCK = NameTable(
    [
        Rule("upsample", "transp_conv.conv", TRANSPOSED_CONV_AXES),
        Rule("conv_#", "conv_block.conv#.conv"),
        Rule("norm_#", "conv_block.norm#"),
    ]
)
_FUSION = NameTable([Rule(name, name) for name in ("query", "key", "value", "gate", "alpha", "norm")])
_PYRAMID = NameTable(
    [
        Rule("conv_0", "convs.0", TRANSPOSED_CONV_AXES),
        Rule("conv_1", "convs.1", TRANSPOSED_CONV_AXES),
        Rule("conv_#", "convs.#"),
        Rule("norm_#", "norms.#"),
    ]
)


def l3seg_names(config: L3SegConfig) -> NameTable:
    if isinstance(config.vision, PlainVitConfig):
        vision = FAMILIES[config.vision.kind]
    else:
        vision = SWIN if config.vision.version == 1 else SWIN_V2
    text = BERT if config.text.token_types else DISTILBERT  # RoBERTa has BERT's names.
    return NameTable(
        [
            *vision.names.under("vision", "vision"),
            *_PYRAMID.under("pyramid", "pyramid"),
            *text.names.under("text", "text"),
            *_FUSION.under("decoder/fusion_#", "fusions.#"),
            *UP_BLOCK.under("decoder/up_#", "up_blocks.#"),
            Rule("decoder/head", "head"),
        ],
        dropped=[BATCH_COUNTS],
        aliases=vision.names.aliases,
    )
