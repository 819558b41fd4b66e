"""A reader for what `torch.save` writes, in its zip and its legacy format.

A pickle can name any function and have it called. Here, each name resolves to an inert stand-in, so nothing
from the file runs. Tensors are read-only views of the mapped file.
"""

import io
import math
import mmap
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from conversion.errors import ConversionError
from conversion.stand_ins import Storage, StoredTensor, stand_in, tensors_in

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_MAGIC = b"PK\x03\x04"
# A broadcast tensor may exceed its storage; in real files, only small index buffers do.
_MAX_BROADCAST_ELEMENTS = 2**24
# Hashing a tuple visits all that it holds, shared or not, and recurses without a limit. Summed over a file's
# tuples, a tensor costs about a hundred such visits.
_MAX_TUPLE_VISITS = 10**7
_MUTATIONS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), errors="replace")  # Python 2 wrote NumPy's bytes as text.
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        return stand_in(module, name)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # The legacy format stores a module's class with its source code.
            return pid[1]
        _, kind, key, _, size, *view = pid
        if any(view):
            raise ConversionError("it holds storage views, which PyTorch stopped writing in version 0.4")
        if (type(kind), type(key), type(size)) != (str, str, int):
            raise ValueError("a storage has an impossible description")
        return self.storages.setdefault(key, Storage(key, kind, size))


def _screen(stream: Any) -> None:
    """Pass over the next pickle, building nothing, and refuse what would exhaust the unpickler."""
    # In place of each object, the visits that hashing it would take.
    stack: list[int] = []
    memo: dict[Any, int] = {}
    marks: list[int] = []
    visits = 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        name, taken = opcode.name, opcode.stack_before
        # Where a mark is on top, POP takes that.
        if name.startswith("EXT") or (name == "POP" and marks[-1:] == [len(stack)]):
            raise ValueError(f"it uses the opcode {name}, which no checkpoint needs")
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            # The unpickler allocates whatever a memo index claims, as it does for a length.
            if (index := len(memo) if argument is None else argument) > count:
                raise ValueError("a memo index is out of range")
            memo[index] = stack[-1]
        else:
            marked = pickletools.markobject in taken
            first = marks.pop() - taken.index(pickletools.markobject) if marked else len(stack) - len(taken)
            if name in _MUTATIONS:
                del stack[first + 1 :]
                continue
            size = memo[argument] if name.endswith("GET") else 1 + sum(stack[first:])
            stack[first:] = [size] * len(opcode.stack_after)
            if (visits := visits + size - 1) > _MAX_TUPLE_VISITS:
                raise ConversionError("its tuples are nested or shared far more than any checkpoint's")


def _unpickle(stream: Any) -> tuple[Any, dict[str, Storage]]:
    """Read the next pickle in `stream`, with the storages that it refers to."""
    start = stream.tell()
    _screen(stream)
    length = stream.tell() - start
    stream.seek(start)
    unpickler = _Unpickler(stream.read(length))
    return unpickler.load(), unpickler.storages


def _open_zip(path: Path, content: mmap.mmap) -> tuple[Any, Callable[[Storage], int]]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def span(name: str) -> slice:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ConversionError("it is a compressed archive, which torch.save does not write. Unpack it")
        name_length, extra_length = struct.unpack_from("<HH", content, member.header_offset + 26)
        start = member.header_offset + 30 + name_length + extra_length
        return slice(start, start + member.file_size)

    def locate(storage: Storage) -> int:
        data = span(f"data/{storage.key}")
        if data.stop - data.start < storage.size * storage.dtype.itemsize:
            raise ValueError("a storage is smaller than it claims")
        return data.start

    if "byteorder" in members and content[span("byteorder")] != b"little":
        raise ConversionError("it was saved on a big-endian machine")
    return _unpickle(io.BytesIO(content[span("data.pkl")]))[0], locate


def _open_legacy(content: mmap.mmap) -> tuple[Any, Callable[[Storage], int]]:
    """Five pickles (magic, version, system, object, storage keys), then each storage after its size."""
    if _unpickle(content)[0] != _LEGACY_MAGIC:
        raise ConversionError("it is a pickle, but not one written by torch.save")
    _version, _system, (root, storages), (keys, _) = (_unpickle(content) for _ in range(4))
    starts, position = {}, content.tell()
    for key in keys:
        starts[key] = position + 8
        position = starts[key] + storages[key].size * storages[key].dtype.itemsize
    if position > len(content):
        raise ValueError("it ends before its tensors do")
    return root, lambda storage: starts[storage.key]


def _view(tensor: StoredTensor, content: mmap.mmap, start: int) -> np.ndarray:
    storage, offset, shape, strides = tensor
    if not all(type(n) is int and n >= 0 for n in (storage.size, offset, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    if 0 in shape:
        return np.zeros(shape, storage.dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if last >= storage.size or math.prod(shape) > max(storage.size, _MAX_BROADCAST_ELEMENTS):
        raise ValueError("a tensor is larger than its storage")
    data = np.frombuffer(content, storage.dtype, storage.size, start)[offset:]
    return np.lib.stride_tricks.as_strided(data, shape, [s * data.itemsize for s in strides], writeable=False)


def read_torch_pickle(path: Path) -> dict[str, np.ndarray]:
    """Every tensor in the file, named by the keys that lead to it, joined by dots."""
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        root, locate = _open_zip(path, content) if content[:4] == _ZIP_MAGIC else _open_legacy(content)
        return {name: _view(t, content, locate(t.storage)) for name, t in tensors_in(root, (), set())}
    except ConversionError as error:
        raise ConversionError(f"{path} was refused: {error}.") from None
    except Exception as error:  # Unpickling damaged data can raise nearly any type.
        reason = str(error)[:200]
        raise ConversionError(f"{path} is truncated or damaged ({reason}). Fetch it again.") from error
