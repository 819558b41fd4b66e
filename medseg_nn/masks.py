"""Which parameters train, decided by their paths."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_nn.dense import FACTOR_NAMES

Tree = Mapping[str, Any]


def holds_factors(name: Any, child: Any) -> bool:
    """Whether `child` is an adapter's factors, or some of them, and not a layer that shares their `name`."""
    return (
        name in FACTOR_NAMES
        and isinstance(child, Mapping)
        and all(key in FACTOR_NAMES[name] and not isinstance(leaf, Mapping) for key, leaf in child.items())
    )


def trainable_mask(params: Tree, also: Sequence[str] = ()) -> dict[str, Any]:
    """Choose the parameters that train: the adapters' factors, and any others that are named.

    Args:
        params: Parameters or their shapes, whole or in part.
        also: Globs over paths joined by slashes. One that matches nothing is an error, since it would
            leave frozen what was meant to train.

    Returns:
        A tree like `params`, which is True where a parameter trains.

    Example:
        >>> trainable, frozen = partition(params, trainable_mask(params, also=["decoder/*"]))
    """
    adapters = flatten_dict(params, is_leaf=lambda path, child: bool(path) and holds_factors(path[-1], child))
    mask = {path: path[:-1] in adapters for path in flatten_dict(params)}
    for pattern in [also] if isinstance(also, str) else also:
        matches = [path for path in mask if fnmatchcase("/".join(path), pattern)]
        if not matches:
            raise ValueError(f"{pattern!r} matches no parameter. Paths begin with one of {list(params)}.")
        mask.update(dict.fromkeys(matches, True))
    return unflatten_dict(mask)


def partition(params: Tree, mask: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split parameters by a mask.

    Args:
        params: A tree of parameters.
        mask: A tree like it, which is True where a parameter trains.

    Returns:
        The trainable tree and the frozen one.

    Example:
        >>> trainable, frozen = partition(params, trainable_mask(params))
    """
    leaves, chosen = flatten_dict(params), flatten_dict(mask)
    trainable = {path: leaf for path, leaf in leaves.items() if chosen[path]}
    frozen = {path: leaf for path, leaf in leaves.items() if not chosen[path]}
    return unflatten_dict(trainable), unflatten_dict(frozen)


def merge(*trees: Tree) -> dict[str, Any]:
    """Join trees, undoing `partition`.

    Args:
        trees: Trees of parameters. Where two share a path, the later one wins.

    Returns:
        One tree with every path of them all.

    Example:
        >>> model.apply({"params": merge(trainable, frozen)}, x)
    """
    return unflatten_dict({path: leaf for tree in trees for path, leaf in flatten_dict(tree).items()})
