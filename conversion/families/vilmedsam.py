"""The names of Simple-ViLMedSAM's parameters in its authors' files, and in its PyTorch twin."""

from conversion.families.sam import SAM
from conversion.name_table import BATCH_COUNTS, NameTable, Rule

_MLP = NameTable([Rule("expand", "lin1"), Rule("contract", "lin2")])
_ATTENTION = NameTable(
    [Rule("query", "q_proj"), Rule("key", "k_proj"), Rule("value", "v_proj"), Rule("output", "out_proj")]
)
_UPSCALING = NameTable(
    [Rule("conv_1", "1"), Rule("conv_2", "3"), Rule("norm", "5"), Rule("conv_3", "8"), Rule("head", "10")]
)
DECODER = NameTable(
    [
        Rule("prompt/input_norm", "norm_input"),
        Rule("prompt/conv_1", "proj.0"),
        Rule("prompt/norm_1", "proj.2"),
        Rule("prompt/conv_2", "proj.3"),
        Rule("prompt/norm_2", "proj.5"),
        Rule("prompt/conv_3", "proj.6"),
        Rule("prompt/norm_3", "norm1"),
        *_MLP.under("prompt/mlp", "mlp_map"),
        Rule("prompt/mlp_norm", "norm_map"),
        *_ATTENTION.under("attention_#", "cross_attn#"),
        Rule("attention_norm_1", "norm2"),
        *_MLP.under("mlp", "mlp"),
        Rule("mlp_norm", "norm3"),
        Rule("attention_norm_2", "norm4"),
        *_UPSCALING.under("upscaling_#", "output_upscaling#"),
    ],
    dropped=[BATCH_COUNTS],
)
TWIN = NameTable(
    [
        *(
            Rule(f"sam/block_#/attention/{name}/lora", f"sam.vision_encoder.layers.#.attn.qkv.{name}_lora")
            for name in ("query", "value")
        ),
        *SAM.names.under("sam", "sam"),
        *DECODER.under("decoder", "decoder"),
    ],
    dropped=[BATCH_COUNTS],
)


def lora_names(depth: int) -> NameTable:
    """The authors number the adapted projections straight through SAM, each query before its value."""
    layers = [f"block_{block}/attention/{name}" for block in range(depth) for name in ("query", "value")]
    return NameTable(
        [
            Rule(f"{layer}/lora/{factor}", f"w_{factor}_{number:03}", kernel_axes=(1, 0))
            for number, layer in enumerate(layers)
            for factor in "ab"
        ],
        dropped=[r"(prompt_encoder|mask_decoder)\..*"],
    )
