"""BERT, DistilBERT and RoBERTa in Hugging Face files."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from conversion.errors import ConversionError
from conversion.families.family import Family
from conversion.families.shapes import Shapes, unknown_heads
from conversion.name_table import NameTable, Rule
from medseg_nn import Bert, BertConfig

_IDS = jax.ShapeDtypeStruct((1, 1), np.int32)
_EMBEDDINGS = [
    Rule("words", "embeddings.word_embeddings"),
    Rule("positions", "embeddings.position_embeddings"),
    Rule("token_types", "embeddings.token_type_embeddings"),
    Rule("embedding_norm", "embeddings.LayerNorm"),
]
_BUFFERS_AND_HEADS = [r"embeddings\.(position|token_type)_ids", r"(classifier|qa_outputs)\..*"]
# The prefix that a task head brings, and what early files call a norm's parameters.
_ALIASES = {r"^(distil)?bert\.": "", r"Norm\.gamma$": "Norm.weight", r"Norm\.beta$": "Norm.bias"}

_BERT_NAMES = NameTable(
    [
        *_EMBEDDINGS,
        Rule("block_#/query", "encoder.layer.#.attention.self.query"),
        Rule("block_#/key", "encoder.layer.#.attention.self.key"),
        Rule("block_#/value", "encoder.layer.#.attention.self.value"),
        Rule("block_#/output", "encoder.layer.#.attention.output.dense"),
        Rule("block_#/attention_norm", "encoder.layer.#.attention.output.LayerNorm"),
        Rule("block_#/mlp/expand", "encoder.layer.#.intermediate.dense"),
        Rule("block_#/mlp/contract", "encoder.layer.#.output.dense"),
        Rule("block_#/mlp_norm", "encoder.layer.#.output.LayerNorm"),
    ],
    dropped=[*_BUFFERS_AND_HEADS, r"(pooler|cls)\..*"],
    aliases=_ALIASES,
)
_ROBERTA_NAMES = NameTable(
    _BERT_NAMES.rules, dropped=[*_BUFFERS_AND_HEADS, r"(pooler|lm_head)\..*"], aliases={r"^roberta\.": ""}
)
_DISTILBERT_NAMES = NameTable(
    [
        *_EMBEDDINGS,
        Rule("block_#/query", "transformer.layer.#.attention.q_lin"),
        Rule("block_#/key", "transformer.layer.#.attention.k_lin"),
        Rule("block_#/value", "transformer.layer.#.attention.v_lin"),
        Rule("block_#/output", "transformer.layer.#.attention.out_lin"),
        Rule("block_#/attention_norm", "transformer.layer.#.sa_layer_norm"),
        Rule("block_#/mlp/expand", "transformer.layer.#.ffn.lin1"),
        Rule("block_#/mlp/contract", "transformer.layer.#.ffn.lin2"),
        Rule("block_#/mlp_norm", "transformer.layer.#.output_layer_norm"),
    ],
    dropped=[*_BUFFERS_AND_HEADS, r"(vocab_(transform|layer_norm|projector)|pre_classifier)\..*"],
    aliases=_ALIASES,
)

# What `config.json` calls each of `BertConfig`'s sizes.
_SHARED_KEYS = {"vocabulary": "vocab_size", "max_length": "max_position_embeddings"}
_BERT_KEYS = _SHARED_KEYS | {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}
_DISTILBERT_KEYS = _SHARED_KEYS | {
    "width": "dim",
    "depth": "n_layers",
    "heads": "n_heads",
    "mlp_width": "hidden_dim",
}


def _build_bert(config: Mapping[str, Any]) -> Bert:
    return Bert(
        BertConfig(
            **{size: config[key] for size, key in _BERT_KEYS.items()},
            token_types=config.get("type_vocab_size", 2),
            epsilon=config.get("layer_norm_eps", 1e-12),
        )
    )


def _build_roberta(config: Mapping[str, Any]) -> Bert:
    sizes, offset = _build_bert(config).config, config.get("pad_token_id", 1) + 1
    return Bert(dataclasses.replace(sizes, max_length=sizes.max_length - offset, position_offset=offset))


def _build_distilbert(config: Mapping[str, Any]) -> Bert:
    return Bert(BertConfig(**{size: config[key] for size, key in _DISTILBERT_KEYS.items()}))


def infer_text_settings(shapes: Shapes, keys: Mapping[str, str] = _BERT_KEYS) -> dict[str, Any]:
    vocabulary, width = shapes.of("words/embedding", 2)
    sizes = {
        "vocabulary": vocabulary,
        "max_length": shapes.of("positions/embedding", 2)[0],
        "width": width,
        "depth": shapes.count("block_{}/mlp_norm/scale"),
        "heads": unknown_heads(width),
        "mlp_width": shapes.of("block_0/mlp/expand/kernel", 2)[0],
    }
    return {keys[size]: value for size, value in sizes.items()}


def _infer_bert(shapes: Shapes) -> dict[str, Any]:
    token_types = shapes.of("token_types/embedding", 2)[0]
    if token_types == 1:
        raise ConversionError(
            "has one token type, as RoBERTa does, which names its tensors like BERT but counts positions "
            "otherwise. To say which it is, put its config.json beside it."
        )
    return infer_text_settings(shapes) | {"type_vocab_size": token_types, "layer_norm_eps": 1e-12}


def _infer_roberta(shapes: Shapes) -> dict[str, Any]:
    token_types = shapes.of("token_types/embedding", 2)[0]
    usual = {"layer_norm_eps": 1e-5, "pad_token_id": 1}
    return infer_text_settings(shapes) | {"type_vocab_size": token_types} | usual


BERT = Family(
    BertConfig,
    _build_bert,
    _IDS,
    {"Hugging Face": _BERT_NAMES},
    _infer_bert,
    assumed={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
)
ROBERTA = Family(
    BertConfig, _build_roberta, _IDS, {"Hugging Face": _ROBERTA_NAMES}, _infer_roberta, BERT.assumed
)
DISTILBERT = Family(
    BertConfig,
    _build_distilbert,
    _IDS,
    {"Hugging Face": _DISTILBERT_NAMES},
    lambda shapes: infer_text_settings(shapes, _DISTILBERT_KEYS),
    assumed={"activation": "gelu"},
)
