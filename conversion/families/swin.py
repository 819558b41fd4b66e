"""Swin V1 and V2 in Hugging Face files."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np

from conversion.families.family import Family
from conversion.name_table import NameTable, Rule
from l3seg_jax import Swin, SwinConfig

_BLOCK = NameTable(
    [
        Rule("attention/query", "attention.self.query"),
        Rule("attention/key", "attention.self.key"),
        Rule("attention/value", "attention.self.value"),
        Rule("attention/output", "attention.output.dense"),
        Rule("attention/position_table", "attention.self.relative_position_bias_table"),
        Rule("attention/logit_scale", "attention.self.logit_scale"),
        Rule("attention/position_hidden", "attention.self.continuous_position_bias_mlp.0"),
        Rule("attention/position_output", "attention.self.continuous_position_bias_mlp.2"),
        Rule("attention_norm", "layernorm_before"),
        Rule("mlp/expand", "intermediate.dense"),
        Rule("mlp/contract", "output.dense"),
        Rule("mlp_norm", "layernorm_after"),
    ]
)
_NAMES = NameTable(
    [
        Rule("patches", "embeddings.patch_embeddings.projection"),
        Rule("embedding_norm", "embeddings.norm"),
        *_BLOCK.under("stage_#_block_#", "encoder.layers.#.blocks.#"),
        Rule("merge_#/reduction", "encoder.layers.#.downsample.reduction"),
        Rule("merge_#/norm", "encoder.layers.#.downsample.norm"),
        Rule("final_norm", "layernorm"),
    ],
    dropped=[
        r".*\.(relative_position_index|relative_coords_table)",
        r"(classifier|decoder)\..*",
        r"embeddings\.mask_token",
    ],
)


def _build(version: Literal[1, 2], config: Mapping[str, Any]) -> Swin:
    pretrained_windows = tuple(config.get("pretrained_window_sizes") or ())
    return Swin(
        SwinConfig(
            version=version,
            image_size=int(np.ravel(config["image_size"])[0]),
            patch=config["patch_size"],
            width=config["embed_dim"],
            depths=tuple(config["depths"]),
            heads=tuple(config["num_heads"]),
            window=config["window_size"],
            pretrained_windows=pretrained_windows if any(pretrained_windows) else (),
            mlp_ratio=config.get("mlp_ratio", 4.0),
            qkv_bias=config.get("qkv_bias", True),
            epsilon=config.get("layer_norm_eps", 1e-5),
        )
    )


_IMAGE = jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32)
_ASSUMED = {"hidden_act": "gelu", "use_absolute_embeddings": False, "num_channels": 3}

SWIN = Family(functools.partial(_build, 1), _IMAGE, _NAMES, _ASSUMED)
SWIN_V2 = Family(functools.partial(_build, 2), _IMAGE, _NAMES, _ASSUMED)
