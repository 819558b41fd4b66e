"""Tensors from safetensors files, their sharded form, and PyTorch pickles."""

import json
import os
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors looks up by name)
import numpy as np
import safetensors

from conversion.errors import ConversionError
from conversion.torch_pickle import read_torch_pickle

# What a failed download leaves behind, by its first bytes in lower case.
_NOT_WEIGHTS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull` in its repository",
    b"<!doctype html": "a web page, not the weights. Download it again",
    b"<html": "a web page, not the weights. Download it again",
}


def read_tensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The tensors of a `.safetensors`, `.bin`, `.pt` or `.pth` file, or of the shards that an index lists.

    Names, layouts and types are the file's own. Nothing in the file runs.
    """
    path = Path(path)
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise ConversionError(f"{path} is empty. Fetch it again.")
    for signature, description in _NOT_WEIGHTS.items():
        if head.lstrip().lower().startswith(signature):
            raise ConversionError(f"{path} is {description}.")

    if path.name.endswith(".index.json"):
        return {name: tensor for shard in shards_of(path) for name, tensor in read_tensors(shard).items()}
    if path.suffix != ".safetensors":
        return read_torch_pickle(path)
    try:
        with safetensors.safe_open(path, "numpy") as tensors:
            return {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ConversionError(f"{path} is truncated or damaged ({error}). Fetch it again.") from error


def shards_of(index: Path) -> list[Path]:
    """The files that an index lists, which always lie beside it."""
    names = set(read_json(index).get("weight_map", {}).values())
    return [index.with_name(Path(name).name) for name in sorted(names)]


def read_json(path: Path) -> dict:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ConversionError(f"{path} is not valid JSON ({error}). Fetch it again.") from error
