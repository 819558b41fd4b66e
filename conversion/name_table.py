"""One table of names per family, which serves both directions between Flax and PyTorch."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from conversion.errors import ConversionError
from medseg_nn.masks import Tree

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
        return np.array(tensor.transpose(np.argsort(self.axes)), self.leaf.dtype, order="C")


@dataclasses.dataclass(frozen=True)
class NameTable:
    """`dropped` has patterns for the tensors that are knowingly left out, such as task heads."""

    rules: Sequence[Rule]
    dropped: Sequence[str] = ()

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

    def to_flax(self, tensors: Mapping[str, np.ndarray], shapes: Tree, source: str) -> dict[str, Any]:
        """Fill the tree `shapes` from `tensors`. All must be filled, and all used or knowingly dropped."""
        # Each tensor is let go once copied, so a caller that keeps none never holds a model twice.
        tensors = dict(tensors)
        filled, missing, misshapen = {}, [], []
        for name, parts in self._parts(shapes).items():
            tensor, shape = tensors.pop(name, None), parts[0].shape
            expected = (len(parts) * shape[0], *shape[1:]) if shape else ()
            if tensor is None:
                missing.append(name)
            elif tensor.shape != expected:
                misshapen.append(f"{name} is {tensor.shape}, not {expected}")
            else:
                for part, piece in zip(parts, tensor.reshape(len(parts), *shape), strict=True):
                    filled[part.path] = part.to_flax(piece)
        unexpected = sorted(n for n in tensors if not any(re.fullmatch(p, n) for p in self.dropped))

        faults = {"missing": missing, "misshapen": misshapen, "unexpected": unexpected}
        summary = [_summarise(fault, names) for fault, names in faults.items() if names]
        if summary:
            raise ConversionError(f"{source} does not fit its configuration: {'; '.join(summary)}.")
        return unflatten_dict(filled, sep="/")

    def _parts(self, tree: Tree) -> dict[str, list[_Part]]:
        """The parameters that make up each PyTorch tensor."""
        parts = collections.defaultdict(list)
        for path, leaf in flatten_dict(tree, sep="/").items():
            name, part = self._locate(path, leaf)
            parts[name].append(part)
        return {name: sorted(found, key=lambda part: part.rule_index) for name, found in parts.items()}

    def _locate(self, path: str, leaf: Any) -> tuple[str, _Part]:
        for index, rule in enumerate(self.rules):
            if match := re.fullmatch(rule.flax.replace("#", r"(\d+)") + r"(?:/(.+))?", path):
                *indices, rest = match.groups()
                name, axes = rule.torch.replace("#", "{}").format(*indices), tuple(range(leaf.ndim))
                if rest:
                    name += "." + _LEAF_NAMES.get(rest, rest.replace("/", "."))
                if rest == "kernel" or (rest is None and rule.kernel_axes):
                    axes = rule.kernel_axes or _KERNEL_AXES[leaf.ndim]
                shape = (1,) * rule.leading_axes + tuple(leaf.shape[axis] for axis in axes)
                return name, _Part(index, path, leaf, axes, shape)
        raise KeyError(f"No rule names the parameter {path}.")


def _summarise(fault: str, names: Sequence[str]) -> str:
    shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    return f"{len(names)} {fault} tensor{'s' if len(names) > 1 else ''} ({shown})"
