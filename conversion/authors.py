"""Checkpoints in the format of Simple-ViLMedSAM's authors: a decoder, and LoRA factors in `lora/`."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from conversion.errors import ConversionError
from conversion.families.vilmedsam import DECODER, lora_names
from conversion.tensor_files import Tensors, open_tensors, read_tensors
from medseg_nn import merge, partition, trainable_mask
from medseg_nn.masks import Tree
from medseg_nn.parameters import variable_shapes
from vilmedsam_jax import (
    SAM_VIT_B,
    SAM_VIT_H,
    SAM_VIT_L,
    DecoderConfig,
    SamConfig,
    ViLMedSAM,
    ViLMedSAMConfig,
)

_DECODER_PREFIX = "model."
_SAM_BY_WIDTH = {sam.width: sam for sam in (SAM_VIT_B, SAM_VIT_L, SAM_VIT_H)}


def read_authors_checkpoint(
    path: str | os.PathLike[str], sam: SamConfig | None = None
) -> tuple[ViLMedSAMConfig, dict[str, Any]]:
    """The configuration and the trained variables in a `best_model.pth` and in `lora/best_model.pth`.

    SAM's own weights are in neither: `medseg_nn.merge` them in under `params/sam`. Unless `sam` is given,
    the width of the factors decides between ViT-B, L and H. The authors' models expect BGR images that
    were padded before they were normalised.
    """
    path = Path(path)
    lora_path = path.parent / "lora" / path.name
    for file in (path, lora_path):
        if not file.is_file():
            raise ConversionError(
                f"{file} does not exist. The authors save a decoder and, in lora/, its LoRA."
            )
    decoder = read_authors_decoder(path)
    lora = read_tensors(lora_path)

    rank, width = _shape(lora, "w_a_000", 2, lora_path)
    if sam is None and width not in _SAM_BY_WIDTH:
        raise ConversionError(
            f"{lora_path} adapts a SAM {width} wide, which is not ViT-B, L or H. Name its SAM."
        )
    sam = sam or _SAM_BY_WIDTH[width]
    if sam.width != width:
        raise ConversionError(
            f"{lora_path} adapts a SAM {width} wide, but the one given is {sam.width} wide."
        )
    config = ViLMedSAMConfig(
        sam=sam,
        decoder=DecoderConfig(
            attention_width=_shape(decoder, "cross_attn1.q_proj.weight", 2, path)[0],
            mlp_width=_shape(decoder, "mlp.lin1.weight", 2, path)[0],
        ),
        image_size=_shape(decoder, "norm_input.weight", 3, path)[-1] * sam.patch,
        rank=rank,
    )

    images = jax.ShapeDtypeStruct((1, config.image_size, config.image_size, 3), np.float32)
    maps = jax.ShapeDtypeStruct((1, config.grid, config.grid), np.float32)
    shapes = variable_shapes(ViLMedSAM(config).init, images, maps)
    filled = DECODER.to_variables(
        decoder, {name: tree["decoder"] for name, tree in shapes.items()}, str(path)
    )
    factors = lora_names(sam.depth).to_flax(lora, _lora_of(shapes), str(lora_path))
    return config, merge({"params": {"sam": factors}}, {name: {"decoder": t} for name, t in filled.items()})


def read_authors_decoder(path: Path) -> Tensors:
    """Whatever lies beside the model, such as an optimiser's state, is no part of it."""
    stored = open_tensors(path).items()
    return {n.removeprefix(_DECODER_PREFIX): t for n, t in stored if n.startswith(_DECODER_PREFIX)}


def is_authors_checkpoint(path: Path) -> bool:
    known, unknown = DECODER.coverage(read_authors_decoder(path))
    return known > len(unknown)


def authors_tensors(
    config: ViLMedSAMConfig, variables: Tree
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The decoder's tensors, which the authors save under the key `model`, and those of their LoRA file."""
    return DECODER.to_torch(_decoder_of(variables)), lora_names(config.sam.depth).to_torch(
        _lora_of(variables)
    )


def _decoder_of(variables: Tree) -> Tree:
    return merge(variables["params"]["decoder"], variables["batch_stats"]["decoder"])


def _lora_of(variables: Tree) -> Tree:
    sam = variables["params"].get("sam", {})
    return partition(sam, trainable_mask(sam))[0]


def _shape(tensors: Tensors, name: str, ndim: int, file: Path) -> tuple[int, ...]:
    if name not in tensors or len(tensors[name].shape) != ndim:
        raise ConversionError(f"{file} is not in the authors' format: it has no {name} with {ndim} axes.")
    return tensors[name].shape
