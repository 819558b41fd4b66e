"""PyTorch checkpoints as Flax variables, without PyTorch."""

from conversion.authors import authors_tensors, read_authors_checkpoint
from conversion.clip_inputs import ClipInputs, clip_inputs
from conversion.errors import ConversionError, UnknownModelError
from conversion.families import model_types
from conversion.pretrained import load_pretrained
from conversion.tensor_files import read_tensors

__all__ = [
    "ClipInputs",
    "ConversionError",
    "UnknownModelError",
    "authors_tensors",
    "clip_inputs",
    "load_pretrained",
    "model_types",
    "read_authors_checkpoint",
    "read_tensors",
]
