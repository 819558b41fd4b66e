"""OpenAI's CLIP in Hugging Face files."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from conversion.errors import ConversionError
from conversion.families.bert import infer_text_settings
from conversion.families.family import Family
from conversion.families.shapes import Shapes, Unknown, unknown_heads
from conversion.name_table import NameTable, Rule
from medseg_nn import BertConfig
from vilmedsam_jax import Clip, ClipConfig, VitConfig

_BLOCK = NameTable(
    [
        Rule("attention_norm", "layer_norm1"),
        Rule("attention/query", "self_attn.q_proj"),
        Rule("attention/key", "self_attn.k_proj"),
        Rule("attention/value", "self_attn.v_proj"),
        Rule("attention/output", "self_attn.out_proj"),
        Rule("mlp_norm", "layer_norm2"),
        Rule("mlp/expand", "mlp.fc1"),
        Rule("mlp/contract", "mlp.fc2"),
    ]
)
_NAMES = NameTable(
    [
        Rule("vision/patches", "vision_model.embeddings.patch_embedding"),
        Rule("vision/class_token", "vision_model.embeddings.class_embedding"),
        Rule("vision/positions", "vision_model.embeddings.position_embedding.weight"),
        Rule("vision/embedding_norm", "vision_model.pre_layrnorm"),
        *_BLOCK.under("vision/block_#", "vision_model.encoder.layers.#"),
        Rule("vision/final_norm", "vision_model.post_layernorm"),
        Rule("vision/projection", "visual_projection"),
        Rule("text/words", "text_model.embeddings.token_embedding"),
        Rule("text/positions", "text_model.embeddings.position_embedding"),
        *_BLOCK.under("text/block_#", "text_model.encoder.layers.#"),
        Rule("text/final_norm", "text_model.final_layer_norm"),
        Rule("text/projection", "text_projection"),
    ],
    dropped=["logit_scale", r".*\.position_ids"],
)
# Early files, OpenAI's own among them, give this id in error; their end token is the vocabulary's last.
_PLACEHOLDER_END_TOKEN = 2


def _tower_sizes(tower: Mapping[str, Any], width: int, heads: int) -> dict[str, Any]:
    """`transformers` may leave out a setting that has its default."""
    return {
        "width": tower.get("hidden_size", width),
        "depth": tower.get("num_hidden_layers", 12),
        "heads": tower.get("num_attention_heads", heads),
        "mlp_width": tower.get("intermediate_size", 4 * width),
        "epsilon": tower.get("layer_norm_eps", 1e-5),
    }


def _build(config: Mapping[str, Any]) -> Clip:
    vision, text = config["vision_config"], config["text_config"]
    activations = {tower.get("hidden_act", "quick_gelu") for tower in (vision, text)}
    if activations not in ({"gelu"}, {"quick_gelu"}):
        raise ConversionError(f"has the hidden_act {sorted(activations)}; both must be gelu, or quick_gelu.")
    end_token = text.get("eos_token_id")
    return Clip(
        ClipConfig(
            kind="openai",
            vision=VitConfig(
                image_size=vision.get("image_size", 224),
                patch=vision.get("patch_size", 32),
                **_tower_sizes(vision, width=768, heads=12),
            ),
            text=BertConfig(
                vocabulary=text.get("vocab_size", 49_408),
                max_length=text.get("max_position_embeddings", 77),
                **_tower_sizes(text, width=512, heads=8),
            ),
            embedding_width=config.get("projection_dim", 512),
            activation=activations.pop(),
            end_token=None if end_token == _PLACEHOLDER_END_TOKEN else end_token,
        )
    )


def example_inputs(clip: Clip) -> tuple[jax.ShapeDtypeStruct, ...]:
    size = clip.config.vision.image_size
    return jax.ShapeDtypeStruct((1, size, size, 3), np.float32), jax.ShapeDtypeStruct((1, 1), np.int32)


def infer_vision_settings(vision: Shapes) -> dict[str, Any]:
    width, _, patch, _ = vision.of("patches/kernel", 4)
    tokens = math.prod(vision.of("positions")) // width
    return {
        "image_size": math.isqrt(tokens - 1) * patch,
        "patch_size": patch,
        "hidden_size": width,
        "num_hidden_layers": vision.count("block_{}/mlp_norm/scale"),
        "num_attention_heads": unknown_heads(width),
        "intermediate_size": vision.of("block_0/mlp/expand/kernel", 2)[0],
    }


def _infer(shapes: Shapes) -> dict[str, Any]:
    text = infer_text_settings(shapes.under("text"))
    both = {"hidden_act": Unknown("quick_gelu in OpenAI's models, gelu in LAION's"), "layer_norm_eps": 1e-5}
    return {
        "vision_config": infer_vision_settings(shapes.under("vision")) | both,
        "text_config": text | both | {"eos_token_id": text["vocab_size"] - 1},
        "projection_dim": shapes.of("vision/projection/kernel", 2)[0],
    }


CLIP = Family(
    ClipConfig,
    _build,
    example_inputs,
    {"Hugging Face": _NAMES},
    _infer,
    assumed={"vision_config.num_channels": 3},
)
