"""Which parameters train, decided by their paths."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_nn.dense import ADAPTER_NAMES

Tree = Mapping[str, Any]


def trainable_mask(params: Tree, also: Sequence[str] = ()) -> dict[str, Any]:
    """A tree like `params` that is True at adapter factors and at paths that match a glob in `also`.

    Paths are joined by slashes, as in `"decoder/*"`. A glob that matches nothing is an error, since
    it would leave frozen what was meant to train.
    """
    mask = {path: any(name in ADAPTER_NAMES for name in path[:-1]) for path in flatten_dict(params)}
    for pattern in [also] if isinstance(also, str) else also:
        matches = [path for path in mask if fnmatchcase("/".join(path), pattern)]
        if not matches:
            raise ValueError(f"{pattern!r} matches no parameter. Paths begin with one of {list(params)}.")
        mask.update(dict.fromkeys(matches, True))
    return unflatten_dict(mask)


def partition(params: Tree, mask: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `params` into the trainable tree and the frozen one."""
    leaves, chosen = flatten_dict(params), flatten_dict(mask)
    trainable = {path: leaf for path, leaf in leaves.items() if chosen[path]}
    frozen = {path: leaf for path, leaf in leaves.items() if not chosen[path]}
    return unflatten_dict(trainable), unflatten_dict(frozen)


def merge(*trees: Tree) -> dict[str, Any]:
    """Join trees, undoing `partition`. Where two share a path, the later one wins."""
    return unflatten_dict({path: leaf for tree in trees for path, leaf in flatten_dict(tree).items()})
