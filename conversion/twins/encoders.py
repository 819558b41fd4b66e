"""The `transformers` models that our configurations describe, and weights for them."""

import numpy as np
import torch
import transformers
from torch import nn

from conversion.name_table import NameTable
from conversion.tensor_files import Tensors
from l3seg_jax import PlainVitConfig, SwinConfig
from medseg_nn import BertConfig
from vilmedsam_jax import ClipConfig, SamConfig, VitConfig


def swin_config(config: SwinConfig) -> transformers.PreTrainedConfig:
    settings = {
        "image_size": config.image_size,
        "patch_size": config.patch,
        "embed_dim": config.width,
        "depths": list(config.depths),
        "num_heads": list(config.heads),
        "window_size": config.window,
        "mlp_ratio": float(config.mlp_ratio),
        "qkv_bias": config.qkv_bias,
        "layer_norm_eps": config.epsilon,
        "drop_path_rate": 0.0,
    }
    if config.version == 1:
        return transformers.SwinConfig(**settings)
    pretrained_windows = list(config.pretrained_windows) or [0] * len(config.depths)
    return transformers.Swinv2Config(**settings, pretrained_window_sizes=pretrained_windows)


def vit_config(config: PlainVitConfig) -> transformers.PreTrainedConfig:
    settings = {
        "image_size": config.image_size,
        "patch_size": config.patch,
        "hidden_size": config.width,
        "num_hidden_layers": config.depth,
        "num_attention_heads": config.heads,
        "layer_norm_eps": config.epsilon,
    }
    if config.kind == "vit":
        return transformers.ViTConfig(**settings, intermediate_size=config.mlp_width)
    settings["mlp_ratio"] = config.mlp_width // config.width
    if config.kind == "dinov2":
        return transformers.Dinov2Config(**settings)
    return transformers.Dinov2WithRegistersConfig(**settings, num_register_tokens=config.registers)


def bert_config(config: BertConfig) -> transformers.PreTrainedConfig:
    offset = config.position_offset
    settings = {"vocab_size": config.vocabulary, "max_position_embeddings": offset + config.max_length}
    if not config.token_types:
        return transformers.DistilBertConfig(
            **settings,
            dim=config.width,
            n_layers=config.depth,
            n_heads=config.heads,
            hidden_dim=config.mlp_width,
            dropout=0.0,
            attention_dropout=0.0,
        )
    return (transformers.RobertaConfig if offset else transformers.BertConfig)(
        **settings,
        pad_token_id=max(offset - 1, 0),
        hidden_size=config.width,
        num_hidden_layers=config.depth,
        num_attention_heads=config.heads,
        intermediate_size=config.mlp_width,
        type_vocab_size=config.token_types,
        layer_norm_eps=config.epsilon,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )


def sam_config(config: SamConfig) -> transformers.PreTrainedConfig:
    return transformers.SamVisionConfig(
        image_size=config.image_size,
        patch_size=config.patch,
        hidden_size=config.width,
        num_hidden_layers=config.depth,
        num_attention_heads=config.heads,
        mlp_dim=config.mlp_width,
        window_size=config.window,
        global_attn_indexes=list(config.global_blocks),
        output_channels=config.output_width,
        layer_norm_eps=config.epsilon,
    )


def clip_config(config: ClipConfig) -> transformers.PreTrainedConfig:
    if config.kind != "openai":
        raise ValueError("`transformers` has only OpenAI's CLIP; BiomedCLIP's reference is `open_clip`.")

    def tower(sizes: VitConfig | BertConfig) -> dict[str, object]:
        return {
            "hidden_size": sizes.width,
            "num_hidden_layers": sizes.depth,
            "num_attention_heads": sizes.heads,
            "intermediate_size": sizes.mlp_width,
            "layer_norm_eps": sizes.epsilon,
            "hidden_act": config.activation,
        }

    vision, text = config.vision, config.text
    words = {
        "vocab_size": text.vocabulary,
        "max_position_embeddings": text.max_length,
        "bos_token_id": None,
        "eos_token_id": text.vocabulary - 1 if config.end_token is None else config.end_token,
    }
    return transformers.CLIPConfig(
        vision_config=tower(vision) | {"image_size": vision.image_size, "patch_size": vision.patch},
        text_config=tower(text) | words,
        projection_dim=config.embedding_width,
    )


def names_in_memory(model: nn.Module, names: NameTable) -> dict[str, str]:
    """From what each of the model's tensors is called in a file to its name in the state dict."""
    return {names.spelling(name): name for name in model.state_dict()}


def as_state_dict(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.array(t, np.float32, order="C")) for name, t in tensors.items()}


def load_tensors(model: nn.Module, tensors: Tensors, names: NameTable) -> None:
    """Load tensors that have their file names. None may be missing or left over."""
    in_memory = names_in_memory(model, names)
    model.load_state_dict(as_state_dict({in_memory.get(name, name): t for name, t in tensors.items()}))
