"""BERT and DistilBERT in Hugging Face files."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from conversion.families.family import Family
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


def _build_bert(config: Mapping[str, Any]) -> Bert:
    return Bert(
        BertConfig(
            vocabulary=config["vocab_size"],
            width=config["hidden_size"],
            depth=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            mlp_width=config["intermediate_size"],
            max_length=config["max_position_embeddings"],
            token_types=config.get("type_vocab_size", 2),
            epsilon=config.get("layer_norm_eps", 1e-12),
        )
    )


def _build_distilbert(config: Mapping[str, Any]) -> Bert:
    return Bert(
        BertConfig(
            vocabulary=config["vocab_size"],
            width=config["dim"],
            depth=config["n_layers"],
            heads=config["n_heads"],
            mlp_width=config["hidden_dim"],
            max_length=config["max_position_embeddings"],
        )
    )


BERT = Family(
    _build_bert,
    _IDS,
    NameTable(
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
    ),
    assumed={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
)

DISTILBERT = Family(
    _build_distilbert,
    _IDS,
    NameTable(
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
    ),
    assumed={"activation": "gelu"},
)
