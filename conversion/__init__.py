"""PyTorch checkpoints as Flax variables, without PyTorch."""

from conversion.errors import ConversionError
from conversion.pretrained import load_pretrained
from conversion.tensor_files import read_tensors

__all__ = ["ConversionError", "load_pretrained", "read_tensors"]
