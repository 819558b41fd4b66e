"""One table of names per family, which serves both directions between Flax and PyTorch."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from conversion.errors import ConversionError
from conversion.tensor_files import Tensors
from medseg_nn.masks import Tree, merge

_LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
# The axes of a Flax kernel in PyTorch's order, by its number of dimensions.
_KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}
TRANSPOSED_CONV_AXES = (2, 3, 0, 1)
BATCH_COUNTS = r".*\.num_batches_tracked"
_ROWS_AT_ONCE, _ALIGNMENT = 32, 64


@dataclasses.dataclass(frozen=True)
class Rule:
    """A Flax module or parameter and PyTorch's name for it. Each `#` stands for an index, in order.

    `kernel_axes` orders the axes of a module's kernel, or of a parameter that the rule names outright.
    Rules that share a PyTorch name are parts of one tensor, stacked along its first axis in the table's
    order. `leading_axes` counts the axes of length one that PyTorch puts in front.
    """

    flax: str
    torch: str
    kernel_axes: tuple[int, ...] | None = None
    leading_axes: int = 0


class _Part(NamedTuple):
    """A Flax parameter, and its layout in PyTorch."""

    rule_index: int
    path: str
    leaf: Any
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def to_torch(self) -> np.ndarray:
        return np.asarray(self.leaf).transpose(self.axes).reshape(self.shape)

    def to_flax(self, tensor: np.ndarray) -> np.ndarray:
        tensor = tensor.reshape([self.leaf.shape[axis] for axis in self.axes])
        if self.axes != (1, 0):
            return np.require(tensor.transpose(np.argsort(self.axes)), self.leaf.dtype, ["C", "W"])
        # Strips fit the CPU's cache, and so transpose several times faster than a whole matrix.
        kernel = _aligned_empty(self.leaf.shape, self.leaf.dtype)
        for row in range(0, len(tensor), _ROWS_AT_ONCE):
            kernel[:, row : row + _ROWS_AT_ONCE] = tensor[row : row + _ROWS_AT_ONCE].T
        return kernel


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a CPU, JAX takes such an array without copying it."""
    space = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, space.data, -space.ctypes.data % _ALIGNMENT)


@dataclasses.dataclass(frozen=True)
class NameTable:
    """`dropped` has patterns for the tensors that are knowingly left out, such as task heads.

    `aliases` has patterns for other spellings that files use, each with the table's own.
    """

    rules: Sequence[Rule]
    dropped: Sequence[str] = ()
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def under(self, flax: str, torch: str) -> list[Rule]:
        """The rules for this model as a part of a larger one."""
        return [
            dataclasses.replace(r, flax=f"{flax}/{r.flax}", torch=f"{torch}.{r.torch}") for r in self.rules
        ]

    def to_torch(self, tree: Tree) -> dict[str, np.ndarray]:
        """A collection of Flax variables under PyTorch's names, in its layouts."""
        return {
            name: np.concatenate([p.to_torch() for p in parts]) if parts[1:] else parts[0].to_torch()
            for name, parts in self._parts(tree).items()
        }

    def to_flax(self, tensors: Tensors, shapes: Tree, source: str) -> dict[str, Any]:
        """Fill the tree `shapes` from `tensors`. All must be filled, and all used or knowingly dropped."""
        return unflatten_dict(dict(self.stream(tensors, shapes, source)), sep="/")

    def to_variables(self, tensors: Tensors, shapes: Tree, source: str) -> dict[str, Any]:
        """As `to_flax`, for several collections, which PyTorch keeps in one state dict."""
        filled = flatten_dict(self.to_flax(tensors, merge(*shapes.values()), source))
        return unflatten_dict({path: filled[path[1:]] for path in flatten_dict(shapes)})

    def stream(self, tensors: Tensors, shapes: Tree, source: str) -> Iterator[tuple[str, np.ndarray]]:
        """What `to_flax` gives, one path at a time. Names and shapes are checked before anything is read."""
        tensors, expected = self.respelt(tensors, source), self._parts(shapes)
        self._check(tensors, expected, source)
        for name, parts in expected.items():
            pieces = np.asarray(tensors[name]).reshape(len(parts), *parts[0].shape)
            if pieces.dtype.kind in "biu":
                raise ConversionError(
                    f"{source} holds {name} as {pieces.dtype}. Give weights that are not quantised."
                )
            for part, piece in zip(parts, pieces, strict=True):
                if not np.isfinite(values := part.to_flax(piece)).all():
                    raise ConversionError(
                        f"{source} has NaN or infinite values in {name}. Give a checkpoint from before its "
                        "training diverged, or fetch it again."
                    )
                yield part.path, values

    def spelling(self, name: str) -> str:
        for alias, own in self.aliases.items():
            name = re.sub(alias, own, name)
        return name

    def respelt(self, tensors: Tensors, source: str) -> Tensors:
        renamed = {self.spelling(name): tensor for name, tensor in tensors.items()}
        if len(renamed) < len(tensors):
            raise ConversionError(
                f"{source} holds some tensors twice, under different spellings of one name."
            )
        return renamed

    def coverage(self, names: Iterable[str]) -> tuple[int, list[str]]:
        """How many of `names` the rules know, and those that are neither known nor dropped."""
        rules = "|".join(r"\d+".join(map(re.escape, rule.torch.split("#"))) for rule in self.rules)
        kept = [name for name in map(self.spelling, names) if not self._drops(name)]
        is_known = re.compile(rf"({rules})(\.|$)").match
        unknown = [name for name in kept if not is_known(name)]
        return len(kept) - len(unknown), unknown

    def torch_name(self, path: str) -> str:
        return self._match(path)[1]

    def _drops(self, name: str) -> bool:
        return any(re.fullmatch(pattern, name) for pattern in self.dropped)

    def _check(self, tensors: Tensors, expected: Mapping[str, list[_Part]], source: str) -> None:
        missing, misshapen = [], []
        for name, parts in expected.items():
            shape = (len(parts) * parts[0].shape[0], *parts[0].shape[1:]) if parts[0].shape else ()
            if name not in tensors:
                missing.append(name)
            elif tensors[name].shape != shape:
                misshapen.append(f"{name} is {tensors[name].shape}, not {shape}")
        unexpected = sorted(name for name in tensors if name not in expected and not self._drops(name))

        faults = {"missing": missing, "misshapen": misshapen, "unexpected": unexpected}
        if summary := [summarise(fault, names) for fault, names in faults.items() if names]:
            raise ConversionError(f"{source} does not fit its configuration: {'; '.join(summary)}.")

    def _parts(self, tree: Tree) -> dict[str, list[_Part]]:
        """The parameters that make up each PyTorch tensor."""
        parts = collections.defaultdict(list)
        for path, leaf in flatten_dict(tree, sep="/").items():
            name, part = self._locate(path, leaf)
            parts[name].append(part)
        return {name: sorted(found, key=lambda part: part.rule_index) for name, found in parts.items()}

    def _locate(self, path: str, leaf: Any) -> tuple[str, _Part]:
        index, name, rest = self._match(path)
        rule, axes = self.rules[index], tuple(range(leaf.ndim))
        if rest == "kernel" or (rest is None and rule.kernel_axes):
            axes = rule.kernel_axes or _KERNEL_AXES[leaf.ndim]
        shape = (1,) * rule.leading_axes + tuple(leaf.shape[axis] for axis in axes)
        return name, _Part(index, path, leaf, axes, shape)

    def _match(self, path: str) -> tuple[int, str, str | None]:
        """The first rule for a parameter, its name in PyTorch, and what the rule leaves of its path."""
        for index, rule in enumerate(self.rules):
            if match := re.fullmatch(rule.flax.replace("#", r"(\d+)") + r"(?:/(.+))?", path):
                *indices, rest = match.groups()
                name = rule.torch.replace("#", "{}").format(*indices)
                if rest:
                    name += "." + _LEAF_NAMES.get(rest, rest.replace("/", "."))
                return index, name, rest
        raise KeyError(f"No rule names the parameter {path}.")


class FlaxNames(NameTable):
    """For a file that already has Flax's paths and layouts, and needs only the checks."""

    def _locate(self, path: str, leaf: Any) -> tuple[str, _Part]:
        return path, _Part(0, path, leaf, tuple(range(leaf.ndim)), leaf.shape)


def summarise(fault: str, names: Sequence[str]) -> str:
    shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    return f"{len(names)} {fault} tensor{'s' if len(names) > 1 else ''} ({shown})"
