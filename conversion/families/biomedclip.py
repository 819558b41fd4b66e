"""BiomedCLIP in OpenCLIP's files: a `timm` ViT and a Hugging Face BERT."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from conversion.errors import ConversionError
from conversion.families.bert import BERT, infer_text_settings
from conversion.families.clip import example_inputs, infer_vision_settings
from conversion.families.family import Family
from conversion.families.shapes import Shapes
from conversion.name_table import NameTable, Rule
from vilmedsam_jax import Clip, ClipConfig, VitConfig

# OpenCLIP's configuration names its towers and gives none of their sizes.
VISION_TOWERS = {"vit_base_patch16_224": VitConfig()}
TEXT_TOWERS = {
    "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract": ClipConfig().text,
    "microsoft/BiomedNLP-PubMedBERT-base-uncased-abstract": ClipConfig().text,
}
_CONTEXT_LENGTH = 256

_BLOCK = NameTable(
    [
        Rule("attention_norm", "norm1"),
        *(Rule(f"attention/{name}", "attn.qkv") for name in ("query", "key", "value")),
        Rule("attention/output", "attn.proj"),
        Rule("mlp_norm", "norm2"),
        Rule("mlp/expand", "mlp.fc1"),
        Rule("mlp/contract", "mlp.fc2"),
    ]
)
_NAMES = NameTable(
    [
        Rule("vision/patches", "visual.trunk.patch_embed.proj"),
        Rule("vision/class_token", "visual.trunk.cls_token", leading_axes=2),
        Rule("vision/positions", "visual.trunk.pos_embed", leading_axes=1),
        *_BLOCK.under("vision/block_#", "visual.trunk.blocks.#"),
        Rule("vision/final_norm", "visual.trunk.norm"),
        Rule("vision/projection", "visual.head.proj"),
        *BERT.names.under("text/bert", "text.transformer"),
        Rule("text/hidden", "text.proj.0"),
        Rule("text/projection", "text.proj.2"),
    ],
    dropped=["logit_scale", r"text\.transformer\.embeddings\.position_ids"],
)

_Sizes = TypeVar("_Sizes")


def _sizes(known: Mapping[str, _Sizes], name: str) -> _Sizes:
    if name not in known:
        raise ConversionError(f"names the tower {name!r}. These load: {', '.join(known)}.")
    return known[name]


def _build(config: Mapping[str, Any]) -> Clip:
    model = config["model_cfg"]
    vision = _sizes(VISION_TOWERS, model["vision_cfg"]["timm_model_name"])
    return Clip(
        ClipConfig(
            kind="biomed",
            vision=dataclasses.replace(vision, image_size=model["vision_cfg"]["image_size"]),
            text=_sizes(TEXT_TOWERS, model["text_cfg"]["hf_model_name"]),
            embedding_width=model["embed_dim"],
        )
    )


def _tower_like(known: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    width, depth = found["hidden_size"], found["num_hidden_layers"]
    for name, sizes in known.items():
        if (sizes.width, sizes.depth) == (width, depth):
            return name
    raise ConversionError(f"has a tower {width} wide and {depth} deep. These load: {', '.join(known)}.")


def _infer(shapes: Shapes) -> dict[str, Any]:
    vision, text = (
        infer_vision_settings(shapes.under("vision")),
        infer_text_settings(shapes.under("text/bert")),
    )
    return {
        "model_cfg": {
            "embed_dim": shapes.of("vision/projection/kernel", 2)[0],
            "vision_cfg": {
                "timm_model_name": _tower_like(VISION_TOWERS, vision),
                "image_size": vision["image_size"],
            },
            "text_cfg": {"hf_model_name": _tower_like(TEXT_TOWERS, text), "context_length": _CONTEXT_LENGTH},
        }
    }


BIOMEDCLIP = Family(
    ClipConfig,
    _build,
    example_inputs,
    {"OpenCLIP": _NAMES},
    _infer,
    assumed={
        "model_cfg.vision_cfg.timm_pool": "",
        "model_cfg.vision_cfg.timm_proj": "linear",
        "model_cfg.text_cfg.hf_proj_type": "mlp",
        "model_cfg.text_cfg.hf_pooler_type": "cls_last_hidden_state_pooler",
    },
)
