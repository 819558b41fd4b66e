"""Whose tensors a file holds, told from their names."""

from collections.abc import Iterator
from typing import NamedTuple

from conversion.families import FAMILIES
from conversion.tensor_files import Tensors

# Keys under which training scripts keep a model, often beside its optimiser.
_CONTAINERS = ("model.", "state_dict.", "model_state_dict.")
# What `DataParallel` and `torch.compile` put before every name.
_WRAPPERS = ("module.", "_orig_mod.")
_DEEPEST_NESTING = 4


class Recognised(NamedTuple):
    """`tensors` are the model's own, unwrapped."""

    model_type: str
    layout: str
    tensors: Tensors


def recognise(tensors: Tensors, expected: str | None = None) -> Recognised | None:
    """The layout that knows the most names, if it knows most of them. Ties go to the `expected` family."""
    best, most = None, 0
    for unwrapped in _unwrappings(tensors, _DEEPEST_NESTING):
        for model_type in sorted(FAMILIES, key=lambda name: name != expected):
            for layout, names in FAMILIES[model_type].layouts.items():
                known, unknown = names.coverage(unwrapped)
                if known > max(most, unknown):
                    best, most = Recognised(model_type, layout, unwrapped), known
    return best


def _unwrappings(tensors: Tensors, depth: int) -> Iterator[Tensors]:
    yield tensors
    for prefix in (*_CONTAINERS, *_WRAPPERS) if depth else ():
        inside = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
        outside = {name: t for name, t in tensors.items() if not name.startswith(prefix)}
        if inside and prefix in _CONTAINERS:
            yield from _unwrappings(inside, depth - 1)
        elif inside and inside.keys().isdisjoint(outside):
            yield from _unwrappings(inside | outside, depth - 1)
