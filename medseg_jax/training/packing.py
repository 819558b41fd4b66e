"""Many small arrays as a few flat vectors, so that the optimiser needs a few kernels instead of a thousand.

Checkpoints hold this layout, so a change to it is a new version of the run format.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_jax.training.sharding import may_split
from medseg_nn.masks import Tree, trainable_mask

_PACKED = "packed"
Path = tuple[str, ...]


def optimizer_groups(tree: Tree) -> Tree:
    """Each leaf's group, `adapters` or `rest`, in a packed tree or a plain one."""
    is_adapter = flatten_dict(trainable_mask(tree))
    groups = {path: "adapters" if is_adapter[path] else "rest" for path in is_adapter}
    return unflatten_dict(groups | {path: path[1] for path in groups if path[0] == _PACKED})


class Packing:
    """The float32 leaves that no sharding splits go into `packed/GROUP`, in the order of their paths.

    The others keep their paths. NumPy arrays stay on the host.
    """

    def __init__(self, shapes: Tree, enabled: bool = True) -> None:
        groups = flatten_dict(optimizer_groups(shapes))
        self._members: dict[Path, dict[Path, tuple[int, ...]]] = {}
        for path, leaf in sorted(flatten_dict(shapes).items()):
            if enabled and leaf.dtype == np.float32 and not may_split("/".join(path), leaf.shape):
                self._members.setdefault((_PACKED, groups[path]), {})[path] = leaf.shape

    def pack(self, tree: Tree) -> Tree:
        leaves = flatten_dict(tree)
        for vector, members in self._members.items():
            parts = [leaves.pop(path).reshape(-1) for path in members]
            leaves[vector] = np.concatenate(parts) if _on_host(parts[0]) else jnp.concatenate(parts)
        return unflatten_dict(leaves)

    def unpack(self, tree: Tree) -> Tree:
        """Other leaves of `tree`, such as frozen ones, pass through."""
        leaves = flatten_dict(tree)
        for vector, members in self._members.items():
            values, sizes = leaves.pop(vector), [math.prod(shape) for shape in members.values()]
            # The gradient of one split is one concatenation, where slices would give a sum of padded vectors.
            parts: Sequence[Any] = (
                np.split(values, np.cumsum(sizes)[:-1]) if _on_host(values) else jax.lax.split(values, sizes)
            )
            for (path, shape), part in zip(members.items(), parts, strict=True):
                leaves[path] = part.reshape(shape)
        return unflatten_dict(leaves)

    def assemble(self, path: Path, plain: Mapping[Path, np.ndarray]) -> np.ndarray:
        """The leaf at `path` of any structure of packed trees, from the leaves of its plain counterpart."""
        if path[-2:] not in self._members:
            return plain[path]
        return np.concatenate([plain[path[:-2] + member].reshape(-1) for member in self._members[path[-2:]]])


def _on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic)
