"""Swin V1 and V2 in Hugging Face's files, Microsoft's and `timm`'s."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np

from conversion.families.family import Family
from conversion.families.shapes import Shapes
from conversion.families.swin_settings import infer_settings
from conversion.name_table import NameTable, Rule
from conversion.tensor_files import Tensors
from l3seg_jax import Swin, SwinConfig

_PROJECTIONS = ("query", "key", "value")
_BUFFERS = r".*\.(relative_position_index|relative_coords_table|attn_mask)"
_MOST_STAGES = 8
# A backbone normalises the stages that it hands to a head. Hugging Face counts them from 1, Microsoft from 0.
_STAGE_NORMS = r"(hidden_states_norms\.(stem|stage\d)|norm\d)\.(weight|bias)"
# A task head brings a prefix, and `transformers` gives V1's tensors other names in memory than in its files.
_ALIASES = {
    r"^swin(v2)?\.": "",
    r"\.attention\.q_proj\.": ".attention.self.query.",
    r"\.attention\.k_proj\.": ".attention.self.key.",
    r"\.attention\.v_proj\.": ".attention.self.value.",
    r"\.attention\.o_proj\.": ".attention.output.dense.",
    r"\.attention\.relative_position_bias\.": ".attention.self.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}


def _positions(version: int, network: str) -> list[Rule]:
    if version == 1:
        return [Rule("position_table", "relative_position_bias_table")]
    return [
        Rule("logit_scale", "logit_scale"),
        Rule("position_hidden", f"{network}.0"),
        Rule("position_output", f"{network}.2"),
    ]


def _hugging_face_names(version: int) -> NameTable:
    attention = [Rule(name, name) for name in _PROJECTIONS] + _positions(
        version, "continuous_position_bias_mlp"
    )
    block = [
        *NameTable(attention).under("attention", "attention.self"),
        Rule("attention/output", "attention.output.dense"),
        Rule("attention_norm", "layernorm_before"),
        Rule("mlp/expand", "intermediate.dense"),
        Rule("mlp/contract", "output.dense"),
        Rule("mlp_norm", "layernorm_after"),
    ]
    return NameTable(
        [
            Rule("patches", "embeddings.patch_embeddings.projection"),
            Rule("embedding_norm", "embeddings.norm"),
            *NameTable(block).under("stage_#_block_#", "encoder.layers.#.blocks.#"),
            Rule("merge_#/reduction", "encoder.layers.#.downsample.reduction"),
            Rule("merge_#/norm", "encoder.layers.#.downsample.norm"),
            Rule("final_norm", "layernorm"),
        ],
        dropped=[_BUFFERS, _STAGE_NORMS, r"(classifier|decoder)\..*", r"embeddings\.mask_token"],
        aliases=_ALIASES,
    )


def _original_names(version: int, merge_offset: int) -> NameTable:
    """Microsoft counts patch merging to the stage before it, and `timm` to the stage after."""
    attention = [
        *([Rule("query/bias", "q_bias"), Rule("value/bias", "v_bias")] if version == 2 else []),
        *(Rule(name, "qkv") for name in _PROJECTIONS),
        *_positions(version, "cpb_mlp"),
        Rule("output", "proj"),
    ]
    block = [
        *NameTable(attention).under("attention", "attn"),
        Rule("attention_norm", "norm1"),
        Rule("mlp/expand", "mlp.fc1"),
        Rule("mlp/contract", "mlp.fc2"),
        Rule("mlp_norm", "norm2"),
    ]
    return NameTable(
        [
            Rule("patches", "patch_embed.proj"),
            Rule("embedding_norm", "patch_embed.norm"),
            *NameTable(block).under("stage_#_block_#", "layers.#.blocks.#"),
            *(
                Rule(f"merge_{stage}/{part}", f"layers.{stage + merge_offset}.downsample.{part}")
                for stage in range(_MOST_STAGES)
                for part in ("reduction", "norm")
            ),
            Rule("final_norm", "norm"),
        ],
        dropped=[_BUFFERS, _STAGE_NORMS, r"head\..*"],
    )


def _with_final_norm(tensors: Tensors, names: NameTable) -> Tensors:
    """A backbone's final norm is that of its last stage. If it has none, one without gain or shift."""
    spelt = {names.spelling(name): tensor for name, tensor in tensors.items()}
    shapes = Shapes(spelt, names)
    stages = [s for s in range(_MOST_STAGES) if shapes.has(f"stage_{s}_block_0/mlp_norm/scale")]
    if not stages or len(spelt) < len(tensors):
        return tensors
    final = names.torch_name("final_norm")
    for norm in (f"hidden_states_norms.stage{stages[-1] + 1}", f"norm{stages[-1]}", final):
        if own := {kind: spelt[f"{norm}.{kind}"] for kind in ("weight", "bias") if f"{norm}.{kind}" in spelt}:
            break
    else:
        width = shapes.of(f"stage_{stages[-1]}_block_0/mlp_norm/scale")
        own = {"weight": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}
    if norm == final and shapes.has("final_norm/scale"):
        return tensors
    others = {name: tensor for name, tensor in spelt.items() if not name.startswith(f"{final}.")}
    return others | {f"{final}.{kind}": tensor for kind, tensor in own.items()}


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


def _family(version: Literal[1, 2]) -> Family:
    return Family(
        SwinConfig,
        functools.partial(_build, version),
        jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32),
        {
            "Hugging Face": _hugging_face_names(version),
            "timm": _original_names(version, merge_offset=1),
            "Microsoft": _original_names(version, merge_offset=0),
        },
        functools.partial(infer_settings, version),
        assumed={"hidden_act": "gelu", "use_absolute_embeddings": False, "num_channels": 3},
        complete=_with_final_norm,
    )


SWIN, SWIN_V2 = _family(1), _family(2)
