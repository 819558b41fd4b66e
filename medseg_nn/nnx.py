"""Adapters on an NNX model. `import medseg_nn` leaves this module out, as NNX is slow to import."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from medseg_nn.adapters.general import Sizes, adapt_general, checked_adapter, draw_factors
from medseg_nn.adapters.targets import Path, choose_layers, listed
from medseg_nn.dense import FACTOR_NAMES, Kind

__all__ = ["AdapterParam", "add_adapters"]

Model = TypeVar("Model", bound=nnx.Module)


class AdapterParam(nnx.Param):
    """An adapter's factor. As a filter it selects those alone, as in `nnx.state(model, AdapterParam)`."""


def add_adapters(
    model: Model, targets: Sequence[str], rank: int = 8, *, key: PRNGKeyArray, kind: Kind = "l3"
) -> Model:
    """Put adapters on an NNX model's `Linear` and `LinearGeneral` layers, without editing its code.

    Args:
        model: The model, which stays as it is.
        targets: Globs over the layers' paths, joined by slashes. Each must match a dense layer.
        rank: The inner width of the factors.
        key: Draws the factors.
        kind: `"l3"` or `"lora"`.

    Returns:
        A copy of `model` that gives the same outputs. Each chosen layer has a new child, `l3` or `lora`,
        whose variables are `AdapterParam`s.

    Example:
        >>> model = add_adapters(model, targets=["*/query", "*/value"], rank=8, key=key)
        >>> optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=AdapterParam)
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be an NNX module, not {type(model).__name__}. "
            "For a Linen model, use `medseg_nn.add_adapters`."
        )
    adapter = checked_adapter(kind, rank)
    model = nnx.clone(model)
    modules: dict[Path, Any] = {
        tuple(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)
    }
    adapted = [path for path, layer in modules.items() if _kinds(layer)]
    dense = [path for path, layer in modules.items() if isinstance(layer, nnx.Linear | nnx.LinearGeneral)]
    chosen = choose_layers(targets, dense, adapted, modules)
    for path, layer_key in zip(chosen, jax.random.split(key, len(chosen)), strict=True):
        layer = modules[path]
        setattr(layer, kind, _Factors(draw_factors(adapter, _sizes(path, layer), layer_key)))
        # In place, so that every holder of a shared layer sees the adapter.
        object.__setattr__(layer, "__class__", _adapted_class(layer.__class__))
    return model


def _sizes(path: Path, layer: Any) -> Sizes:
    if type(layer).__call__ not in (nnx.Linear.__call__, nnx.LinearGeneral.__call__):
        raise ValueError(
            f"{listed([path])} is a {type(layer).__name__}, which has a `__call__` of its own. "
            "Leave it out of `targets`."
        )
    inputs, outputs = np.ravel(layer.in_features).tolist(), np.ravel(layer.out_features).tolist()
    if list(layer.kernel.shape[-len(inputs) - len(outputs) :]) != inputs + outputs:
        raise ValueError(
            f"{listed([path])} is stacked on another axis than its first, so it takes no adapter."
        )
    return Sizes.of_kernel(layer.kernel.shape, len(inputs), len(outputs))


class _Factors(nnx.Module):
    def __init__(self, factors: Mapping[str, Array]) -> None:
        for name, factor in factors.items():
            setattr(self, name, AdapterParam(factor))


@functools.cache
def _adapted_class(original: Any) -> Any:
    def call(self: Any, inputs: Float[Array, "..."], *args: Any, **kwargs: Any) -> Float[Array, "..."]:
        base = original.__call__(self, inputs, *args, **kwargs)
        (kind,) = _kinds(self)
        factors = {name: getattr(getattr(self, kind), name)[...] for name in FACTOR_NAMES[kind]}
        axes, batch_axes = getattr(self, "axis", (-1,)), getattr(self, "batch_axis", ())
        return adapt_general(kind, factors, inputs, base, axes, len(batch_axes))

    members = {"__call__": call, "__module__": __name__}
    return type(original)(f"Adapted{original.__name__}", (original,), members)


def _kinds(layer: nnx.Module) -> list[Kind]:
    return [kind for kind in FACTOR_NAMES if isinstance(getattr(layer, kind, None), _Factors)]
