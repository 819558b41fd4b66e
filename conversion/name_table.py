"""One table of names per family, which serves both directions between Flax and PyTorch."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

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
    """A Flax module or parameter and PyTorch's name for it. Each `#` stands for an index, in order."""

    flax: str
    torch: str
    kernel_axes: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class NameTable:
    """`dropped` has patterns for the tensors that are knowingly left out, such as task heads."""

    rules: Sequence[Rule]
    dropped: Sequence[str] = ()

    def under(self, flax: str, torch: str) -> list[Rule]:
        """The rules for this model as a part of a larger one."""
        return [Rule(f"{flax}/{r.flax}", f"{torch}.{r.torch}", r.kernel_axes) for r in self.rules]

    def to_torch(self, tree: Tree) -> dict[str, np.ndarray]:
        """A collection of Flax variables under PyTorch's names, in its layouts."""
        tensors = {}
        for path, leaf in flatten_dict(tree, sep="/").items():
            name, axes = self._locate(path, leaf.ndim)
            tensors[name] = np.asarray(leaf).transpose(axes)
        return tensors

    def to_flax(self, tensors: Mapping[str, np.ndarray], shapes: Tree, source: str) -> dict[str, Any]:
        """Fill the tree `shapes` from `tensors`. All must be filled, and all used or knowingly dropped."""
        unused, filled, missing, misshapen = set(tensors), {}, [], []
        for path, leaf in flatten_dict(shapes, sep="/").items():
            name, axes = self._locate(path, leaf.ndim)
            expected = tuple(leaf.shape[axis] for axis in axes)
            unused.discard(name)
            if name not in tensors:
                missing.append(name)
            elif tensors[name].shape != expected:
                misshapen.append(f"{name} is {tensors[name].shape}, not {expected}")
            else:
                filled[path] = np.array(tensors[name].transpose(np.argsort(axes)), leaf.dtype, order="C")
        unexpected = sorted(n for n in unused if not any(re.fullmatch(p, n) for p in self.dropped))

        faults = {"missing": missing, "misshapen": misshapen, "unexpected": unexpected}
        summary = [_summarise(fault, names) for fault, names in faults.items() if names]
        if summary:
            raise ConversionError(f"{source} does not fit its configuration: {'; '.join(summary)}.")
        return unflatten_dict(filled, sep="/")

    def _locate(self, path: str, ndim: int) -> tuple[str, tuple[int, ...]]:
        """PyTorch's name for the parameter at `path`, and the order of its axes there."""
        for rule in self.rules:
            if match := re.fullmatch(rule.flax.replace("#", r"(\d+)") + r"(?:/(.+))?", path):
                *indices, leaf = match.groups()
                name = rule.torch.replace("#", "{}").format(*indices)
                if leaf:
                    name += "." + _LEAF_NAMES.get(leaf, leaf.replace("/", "."))
                return name, (rule.kernel_axes or _KERNEL_AXES[ndim]) if leaf == "kernel" else (*range(ndim),)
        raise KeyError(f"No rule names the parameter {path}.")


def _summarise(fault: str, names: Sequence[str]) -> str:
    shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    return f"{len(names)} {fault} tensor{'s' if len(names) > 1 else ''} ({shown})"
