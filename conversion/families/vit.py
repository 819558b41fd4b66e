"""Plain ViTs in Hugging Face files: the original, and DINOv2 with or without registers."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from conversion.errors import ConversionError
from conversion.families.family import Family
from conversion.families.shapes import Shapes, unknown_heads
from conversion.name_table import NameTable, Rule
from l3seg_jax import PlainVit, PlainVitConfig
from l3seg_jax.config import VitKind

_VIT_BLOCK = [
    Rule("attention_norm", "layernorm_before"),
    Rule("mlp_norm", "layernorm_after"),
    Rule("mlp/expand", "intermediate.dense"),
    Rule("mlp/contract", "output.dense"),
]
_DINOV2_BLOCK = [
    Rule("attention_norm", "norm1"),
    Rule("attention_gain", "layer_scale1.lambda1"),
    Rule("mlp_norm", "norm2"),
    Rule("mlp/expand", "mlp.fc1"),
    Rule("mlp/contract", "mlp.fc2"),
    Rule("mlp_gain", "layer_scale2.lambda1"),
]
# `transformers` gives these tensors other names in memory than in its files.
_ATTENTION_ALIASES = {
    r"\.attention\.q_proj\.": ".attention.attention.query.",
    r"\.attention\.k_proj\.": ".attention.attention.key.",
    r"\.attention\.v_proj\.": ".attention.attention.value.",
    r"\.attention\.o_proj\.": ".attention.output.dense.",
}
_VIT_ALIASES = {
    r"\blayers\.": "encoder.layer.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}


def _names(kind: VitKind) -> NameTable:
    block = [
        *(Rule(f"attention/{name}", f"attention.attention.{name}") for name in ("query", "key", "value")),
        Rule("attention/output", "attention.output.dense"),
        *(_VIT_BLOCK if kind == "vit" else _DINOV2_BLOCK),
    ]
    registers = Rule("registers", "embeddings.register_tokens", leading_axes=1)
    return NameTable(
        [
            Rule("patches", "embeddings.patch_embeddings.projection"),
            Rule("class_token", "embeddings.cls_token", leading_axes=2),
            Rule("positions", "embeddings.position_embeddings", leading_axes=1),
            *([registers] if kind == "dinov2_with_registers" else []),
            *NameTable(block).under("block_#", "encoder.layer.#"),
            Rule("final_norm", "layernorm"),
        ],
        dropped=[r"(classifier|decoder|pooler)\..*", r"embeddings\.mask_token"],
        # A task head brings a prefix.
        aliases={rf"^{kind}\.": ""} | _ATTENTION_ALIASES | (_VIT_ALIASES if kind == "vit" else {}),
    )


def _usual_epsilon(kind: VitKind) -> float:
    return 1e-12 if kind == "vit" else 1e-6


def _side(config: Mapping[str, Any], key: str) -> int:
    """A size that may be stated as a pair."""
    side, *others = set(np.ravel(config[key]).tolist())
    if others:
        raise ConversionError(f"sets {key} to {config[key]!r}; only a square is supported.")
    return side


def _build(kind: VitKind, config: Mapping[str, Any]) -> PlainVit:
    width = config["hidden_size"]
    return PlainVit(
        PlainVitConfig(
            kind=kind,
            image_size=_side(config, "image_size"),
            patch=_side(config, "patch_size"),
            width=width,
            depth=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            mlp_width=config["intermediate_size"] if kind == "vit" else int(width * config["mlp_ratio"]),
            registers=config["num_register_tokens"] if kind == "dinov2_with_registers" else 0,
            epsilon=config.get("layer_norm_eps", _usual_epsilon(kind)),
        )
    )


def _infer(kind: VitKind, shapes: Shapes) -> dict[str, Any]:
    width, _, patch, _ = shapes.of("patches/kernel", 4)
    mlp_width = shapes.of("block_0/mlp/expand/kernel", 2)[0]
    settings = {
        "image_size": patch * math.isqrt(shapes.of("positions", 3)[1] - 1),
        "patch_size": patch,
        "hidden_size": width,
        "num_hidden_layers": shapes.count("block_{}/mlp_norm/scale"),
        "num_attention_heads": unknown_heads(width),
        "layer_norm_eps": _usual_epsilon(kind),
    }
    if kind == "dinov2_with_registers":
        settings["num_register_tokens"] = shapes.of("registers", 3)[1]
    return settings | (
        {"intermediate_size": mlp_width} if kind == "vit" else {"mlp_ratio": mlp_width // width}
    )


def _example(module: PlainVit) -> tuple[jax.ShapeDtypeStruct]:
    size = module.config.image_size
    return (jax.ShapeDtypeStruct((1, size, size, 3), np.float32),)


def _family(kind: VitKind) -> Family:
    return Family(
        PlainVitConfig,
        functools.partial(_build, kind),
        _example,
        {"Hugging Face": _names(kind)},
        functools.partial(_infer, kind),
        assumed={"hidden_act": "gelu", "num_channels": 3, "qkv_bias": True, "use_swiglu_ffn": False},
    )


VIT, DINOV2, DINOV2_WITH_REGISTERS = _family("vit"), _family("dinov2"), _family("dinov2_with_registers")
