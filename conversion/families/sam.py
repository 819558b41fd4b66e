"""SAM's image encoder in Hugging Face's files and Meta's."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from conversion.families.family import Family
from conversion.families.shapes import Shapes
from conversion.name_table import NameTable, Rule
from vilmedsam_jax import SAM_VIT_B, SamConfig, SamEncoder

_SHARED_BLOCK = [
    *(Rule(f"attention/{name}", "attn.qkv") for name in ("query", "key", "value")),
    Rule("attention/row_offsets", "attn.rel_pos_h"),
    Rule("attention/column_offsets", "attn.rel_pos_w"),
    Rule("attention/output", "attn.proj"),
    Rule("mlp/expand", "mlp.lin1"),
    Rule("mlp/contract", "mlp.lin2"),
]
_DROPPED = [r"(prompt_encoder|mask_decoder|shared_image_embedding)\..*"]


def _block(norm: str) -> NameTable:
    return NameTable([*_SHARED_BLOCK, Rule("attention_norm", f"{norm}1"), Rule("mlp_norm", f"{norm}2")])


_HUGGING_FACE = NameTable(
    [
        Rule("patches", "vision_encoder.patch_embed.projection"),
        Rule("positions", "vision_encoder.pos_embed"),
        *_block("layer_norm").under("block_#", "vision_encoder.layers.#"),
        Rule("neck_conv_#", "vision_encoder.neck.conv#"),
        Rule("neck_norm_#", "vision_encoder.neck.layer_norm#"),
    ],
    _DROPPED,
)
_META = NameTable(
    [
        Rule("patches", "image_encoder.patch_embed.proj"),
        Rule("positions", "image_encoder.pos_embed"),
        *_block("norm").under("block_#", "image_encoder.blocks.#"),
        Rule("neck_conv_1", "image_encoder.neck.0"),
        Rule("neck_norm_1", "image_encoder.neck.1"),
        Rule("neck_conv_2", "image_encoder.neck.2"),
        Rule("neck_norm_2", "image_encoder.neck.3"),
    ],
    _DROPPED,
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


def _infer(shapes: Shapes) -> dict[str, Any]:
    width, _, patch, _ = shapes.of("patches/kernel", 4)
    grid, depth = shapes.of("positions", 4)[1], shapes.count("block_{}/mlp_norm/scale")
    # A block has a vector, one head wide, for each offset within the square that it attends to.
    offsets = [shapes.of(f"block_{index}/attention/row_offsets", 2) for index in range(depth)]
    sides = [(count + 1) // 2 for count, _ in offsets]
    vision = {
        "image_size": grid * patch,
        "patch_size": patch,
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // offsets[0][1],
        "mlp_dim": shapes.of("block_0/mlp/expand/kernel", 2)[0],
        "window_size": next((side for side in sides if side != grid), grid),
        "global_attn_indexes": [index for index, side in enumerate(sides) if side == grid],
        "output_channels": shapes.of("neck_conv_1/kernel", 4)[0],
        "layer_norm_eps": SAM_VIT_B.epsilon,
    }
    return {"vision_config": vision}


SAM = Family(
    SamConfig,
    _build,
    jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32),
    {"Hugging Face": _HUGGING_FACE, "Meta": _META},
    _infer,
    assumed={
        "vision_config.hidden_act": "gelu",
        "vision_config.num_channels": 3,
        "vision_config.qkv_bias": True,
        "vision_config.use_abs_pos": True,
        "vision_config.use_rel_pos": True,
    },
)
