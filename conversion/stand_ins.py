"""What a checkpoint's pickle builds in place of the objects that it names. Nothing is imported or run."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from conversion.errors import ConversionError

_STORAGE_TYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
# Where a pickled `torch.nn.Module` keeps what its state dict lists.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_Key = str | int


class Storage(NamedTuple):
    key: str
    kind: str
    size: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(_STORAGE_TYPES[self.kind])


class StoredTensor(NamedTuple):
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert:
    """Any other class, function or object. It keeps its items and attributes, where tensors may lie.

    A pickle cannot change the class itself: it would have to call a method that lacks its `self`.
    """

    __slots__ = ("items", "state")
    items: dict[_Key, Any]
    state: Any

    def __new__(cls, /, *_: Any, **__: Any) -> "_Inert":
        self = super().__new__(cls)
        self.items, self.state = {}, None
        return self

    def __call__(self, *_: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, _Key):
            self.items[key] = value

    def extend(self, _: Any) -> None:
        pass

    append = add = extend

    def children(self) -> Iterable[tuple[Any, Any]]:
        state = self.state if isinstance(self.state, dict) else {}
        if all(isinstance(state.get(part), dict) for part in _MODULE_PARTS):
            return [child for part in _MODULE_PARTS for child in state[part].items()]
        return (self.items or state).items()


def stand_in(module: str, name: str) -> Any:
    # A pickle can set attributes on a function, so each is a new object. None may hash a list's items or
    # make a tuple of them, since the screening of a pickle does not follow what lists hold.
    match module, name:
        case "collections", "OrderedDict":
            return lambda items=(): collections.OrderedDict((k, v) for k, v in items if isinstance(k, _Key))
        case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
            return lambda storage, offset, shape, strides, *_: StoredTensor(storage, offset, shape, strides)
        case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return lambda tensor, *_: tensor
        case "torch._tensor", "_rebuild_from_type_v2":  # A subclass, or a tensor with attributes.
            return lambda rebuild, _, arguments, *__: type(arguments) is tuple and rebuild(*arguments)
        case "torch", _ if name in _STORAGE_TYPES:
            return name
        case "torch" | "torch._utils", _ if name.startswith("_rebuild") or name.endswith("Storage"):
            raise ConversionError(
                f"it holds a kind of tensor that cannot be read ({name[:100]!r}), such as a quantised or "
                "sparse one. Save the model's state_dict alone, in float32, float16 or bfloat16"
            )
    return _Inert


def tensors_in(node: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, StoredTensor]]:
    if isinstance(node, StoredTensor):
        yield ".".join(path), node
    elif isinstance(node, Mapping | list | tuple | _Inert) and id(node) not in seen:
        seen.add(id(node))  # Containers can hold themselves.
        for key, child in _children(node):
            if isinstance(key, _Key):
                yield from tensors_in(child, (*path, str(key)), seen)


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, _Inert):
        return node.children()
    return node.items() if isinstance(node, Mapping) else enumerate(node)
