"""SAM's image encoder in Hugging Face files."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from conversion.families.family import Family
from conversion.name_table import NameTable, Rule
from vilmedsam_jax import SAM_VIT_B, SamConfig, SamEncoder

_BLOCK = NameTable(
    [
        Rule("attention_norm", "layer_norm1"),
        *(Rule(f"attention/{name}", "attn.qkv") for name in ("query", "key", "value")),
        Rule("attention/row_offsets", "attn.rel_pos_h"),
        Rule("attention/column_offsets", "attn.rel_pos_w"),
        Rule("attention/output", "attn.proj"),
        Rule("mlp_norm", "layer_norm2"),
        Rule("mlp/expand", "mlp.lin1"),
        Rule("mlp/contract", "mlp.lin2"),
    ]
)
_NAMES = NameTable(
    [
        Rule("patches", "vision_encoder.patch_embed.projection"),
        Rule("positions", "vision_encoder.pos_embed"),
        *_BLOCK.under("block_#", "vision_encoder.layers.#"),
        Rule("neck_conv_#", "vision_encoder.neck.conv#"),
        Rule("neck_norm_#", "vision_encoder.neck.layer_norm#"),
    ],
    dropped=[r"(prompt_encoder|mask_decoder|shared_image_embedding)\..*"],
)


def _build(config: Mapping[str, Any]) -> SamEncoder:
    # `transformers` may leave out a setting that has its default, which is ViT-B's.
    vision, default = config["vision_config"], SAM_VIT_B
    width = vision.get("hidden_size", default.width)
    return SamEncoder(
        SamConfig(
            image_size=vision.get("image_size", default.image_size),
            patch=vision.get("patch_size", default.patch),
            width=width,
            depth=vision.get("num_hidden_layers", default.depth),
            heads=vision.get("num_attention_heads", default.heads),
            mlp_width=vision.get("mlp_dim") or int(width * vision.get("mlp_ratio", 4)),
            window=vision.get("window_size", default.window),
            global_blocks=tuple(vision.get("global_attn_indexes", default.global_blocks)),
            output_width=vision.get("output_channels", default.output_width),
            epsilon=vision.get("layer_norm_eps", default.epsilon),
        )
    )


SAM = Family(
    _build,
    jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32),
    _NAMES,
    assumed={
        "vision_config.hidden_act": "gelu",
        "vision_config.num_channels": 3,
        "vision_config.qkv_bias": True,
        "vision_config.use_abs_pos": True,
        "vision_config.use_rel_pos": True,
    },
)
