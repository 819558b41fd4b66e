"""A source in PyTorch against its conversion in JAX, on random inputs."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from conversion.checkpoint import Checkpoint
from conversion.families import FAMILIES
from conversion.pretrained import load_pretrained
from conversion.tensor_files import Tensors
from conversion.trained import Architecture
from conversion.twins.biomedclip import BiomedClipTwin
from conversion.twins.comparison import compare_layers
from conversion.twins.encoders import as_state_dict
from conversion.twins.exported import build_twin
from medseg_nn import BertConfig
from medseg_nn.masks import Tree
from vilmedsam_jax import ClipConfig

_TOLERANCE = 1e-4
# Rounding can move a pair of tokens across the affinity threshold, which alone costs up to 1e-4.
_TOLERANCE_AFTER_REFINEMENT = 1e-3
_TOKENS = 16


class LayerError(NamedTuple):
    layer: str
    error: float
    tolerance: float

    @property
    def departs(self) -> bool:
        return not self.error <= self.tolerance  # NaN departs too.


def verify_encoder(source: Checkpoint, converted: Path) -> list[LayerError]:
    module, variables = load_pretrained(converted)
    names = FAMILIES[source.config["model_type"]].names
    errors = compare_layers(module, variables, _reference(source), names, _encoder_inputs(module.config))
    return [LayerError(layer, error, _TOLERANCE) for layer, error in errors.items()]


def verify_model(architecture: Architecture, tensors: Tensors, variables: Tree) -> list[LayerError]:
    """The twin with `tensors` against the Flax model with `variables`."""
    shapes, inputs = architecture.inputs(_TOKENS), {"images": _images(architecture.image_size)}
    if "maps" in shapes:
        inputs["maps"] = 255 * np.random.default_rng(0).random(shapes["maps"].shape, np.float32)
    else:
        inputs["ids"], inputs["mask"] = _prompt(architecture.config.text)
    twin = build_twin(architecture, tensors)
    errors = compare_layers(architecture.module, variables, twin, architecture.names, inputs)
    refined = [layer for layer in errors if "maps" in shapes and not layer.startswith("sam/")]
    return [
        LayerError(layer, error, _TOLERANCE_AFTER_REFINEMENT if layer in refined else _TOLERANCE)
        for layer, error in errors.items()
    ]


def _reference(source: Checkpoint) -> torch.nn.Module:
    """`transformers` reads the source's settings and tensors itself, unless another library named them."""
    model_type, tensors = source.config["model_type"], source.tensors
    if model_type == "open_clip":
        twin = BiomedClipTwin(source.module.config)
        twin.load_state_dict(as_state_dict({name: tensors[name] for name in twin.state_dict()}))
        return twin
    if source.names is not FAMILIES[model_type].names:
        tensors = FAMILIES[model_type].names.to_torch(source.params())

    config = transformers.AutoConfig.for_model(**source.config)
    model_class = transformers.MODEL_MAPPING[type(config)]
    if model_type == "sam":
        model_class, config = transformers.SamVisionModel, config.vision_config
    return model_class.from_pretrained(
        None, config=config, state_dict=as_state_dict(tensors), dtype=torch.float32
    )


def _encoder_inputs(config: Any) -> dict[str, np.ndarray]:
    if isinstance(config, BertConfig):
        return dict(zip(("input_ids", "attention_mask"), _prompt(config), strict=True))
    if not isinstance(config, ClipConfig):
        return {"pixel_values": _images(config.image_size)}
    images, (ids, mask) = _images(config.vision.image_size), _prompt(config.text)
    if config.kind == "biomed":
        return {"images": images, "ids": ids, "mask": mask}
    ids[~mask] = config.text.vocabulary - 1 if config.end_token is None else config.end_token
    return {"pixel_values": images, "input_ids": ids}


def _images(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, size, size, 3), np.float32)


def _prompt(config: BertConfig) -> tuple[np.ndarray, np.ndarray]:
    """Token ids whose last quarter is padding, and their mask."""
    length = min(_TOKENS, config.max_length)
    # RoBERTa's padding id lies below its offset, and `transformers` gives that id no position.
    ids = np.random.default_rng(0).integers(config.position_offset, config.vocabulary, size=(1, length))
    return ids, np.arange(length)[None] < length * 3 // 4
