"""Tensors from safetensors files, their sharded form, and PyTorch pickles."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors looks up by name)
import numpy as np
import safetensors

from conversion.errors import ConversionError
from conversion.json_files import read_json
from conversion.torch_pickle import read_torch_pickle

# A megabyte. Linux caches larger writes in huge pages, which a virtual machine can be slow to supply.
_WRITE_VALUES = 2**18
# What a failed download leaves behind, by its first bytes in lower case.
_NOT_WEIGHTS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull` in its repository",
    b"<!doctype html": "a web page, not the weights. Download it again",
    b"<html": "a web page, not the weights. Download it again",
}


@dataclasses.dataclass(frozen=True)
class _Unread:
    """A tensor in a safetensors file, which `np.asarray` reads."""

    path: Path
    file: Any
    name: str
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        try:
            return self.file.get_tensor(self.name)
        except (safetensors.SafetensorError, AttributeError, TypeError) as error:  # NumPy lacks some types.
            raise ConversionError(f"{self.name} in {self.path} cannot be read ({error}).") from error


class Tensor(Protocol):
    """An array, or what `np.asarray` makes one of."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __array__(self) -> np.ndarray: ...


Tensors = Mapping[str, Tensor]


def read_tensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The tensors of a `.safetensors`, `.bin`, `.pt` or `.pth` file, or of the shards that an index lists.

    Names, layouts and types are the file's own. Nothing in the file runs.
    """
    return {name: np.asarray(tensor) for name, tensor in open_tensors(Path(path)).items()}


def open_tensors(path: Path) -> Tensors:
    """As `read_tensors`, but only shapes are read until a tensor is given to `np.asarray`."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise ConversionError(f"{path} is empty. Fetch it again.")
    for signature, description in _NOT_WEIGHTS.items():
        if head.lstrip().lower().startswith(signature):
            raise ConversionError(f"{path} is {description}.")

    if path.name.endswith(".index.json"):
        return _open_shards(path)
    if path.suffix != ".safetensors":
        return read_torch_pickle(path)
    try:
        # Pages of a mapped file would stay resident after their tensor was let go.
        opened = safetensors.safe_open(path, "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise ConversionError(f"{path} is truncated or damaged ({error}). Fetch it again.") from error
    names = opened.keys()
    return {name: _Unread(path, opened, name, tuple(opened.get_slice(name).get_shape())) for name in names}


def _open_shards(index: Path) -> Tensors:
    tensors: dict[str, Tensor] = {}
    for shard in map(open_tensors, shards_of(index)):
        if twice := sorted(tensors.keys() & shard.keys()):
            raise ConversionError(f"Two of the shards in {index} hold {twice[0]}. Fetch them all again.")
        tensors.update(shard)
    return tensors


def write_tensors(path: Path, shapes: Mapping[str, Any], tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """A float32 safetensors file, one tensor at a time; the library's own writer needs them all at once."""
    entries: dict[str, Any] = {}
    end = 0
    for name, tensor in shapes.items():
        start, end = end, end + 4 * math.prod(tensor.shape)
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        data_start = file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in tensors:
            file.seek(data_start + entries[name]["data_offsets"][0])
            values = np.ascontiguousarray(tensor, "<f4").ravel()
            file.writelines(
                values[at : at + _WRITE_VALUES].data for at in range(0, values.size, _WRITE_VALUES)
            )


def shards_of(index: Path) -> list[Path]:
    """The files that an index lists, which always lie beside it."""
    names = set(read_json(index).get("weight_map", {}).values())
    return [index.with_name(Path(name).name) for name in sorted(names)]
