"""Adapters on a Linen model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.core import FrozenDict, freeze
from flax.traverse_util import unflatten_dict
from jaxtyping import PRNGKeyArray

from medseg_nn.adapters.general import checked_adapter, draw_factors
from medseg_nn.adapters.interception import TRACE_ADVICE, Module, with_adapters
from medseg_nn.adapters.shapes import parameter_shape, possible_sizes
from medseg_nn.adapters.targets import Path, choose_layers, listed, matching
from medseg_nn.dense import Kind
from medseg_nn.masks import Tree, holds_factors, merge


def add_adapters(
    module: Module,
    params: Tree,
    targets: Sequence[str],
    rank: int = 8,
    *,
    key: PRNGKeyArray,
    kind: Kind = "l3",
    init: Callable[[Module, PRNGKeyArray], Tree] | None = None,
) -> tuple[Module, Tree]:
    """Put adapters on a Linen model's `Dense` and `DenseGeneral` layers, without editing its code.

    For NNX, see `medseg_nn.nnx.add_adapters`.

    Args:
        module: The model, which stays as it is.
        params: Its parameters, or all its variables with those under `"params"`.
        targets: Globs over the layers' paths, joined by slashes. Each must match a dense layer.
        rank: The inner width of the factors.
        key: Draws the factors.
        kind: `"l3"` or `"lora"`.
        init: Initialises a model, as `lambda model, key: model.init(key, x)` does. It is traced to find the
            layers, which is needed only where their parameters do not show what they are.

    Returns:
        A module and parameters that give the same outputs as before. The parameters have the form and the
        paths of `params`, and each chosen layer has a new child, `l3` or `lora`.

    Example:
        >>> model, params = add_adapters(model, params, targets=["*/query", "*/value"], rank=8, key=key)
        >>> factors, frozen = partition(params, trainable_mask(params))
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"`module` must be a Linen module, not {type(module).__name__}. "
            "For an NNX model, use `medseg_nn.nnx.add_adapters`."
        )
    adapter = checked_adapter(kind, rank)
    has_collections = isinstance(params.get("params"), Mapping)
    modules = dict(_modules(params["params"] if has_collections else params))
    adapted = [path for path, layer in modules.items() if any(holds_factors(*item) for item in layer.items())]
    layers = [path for path in modules if parameter_shape(modules[path], "kernel") and path not in adapted]
    model = with_adapters(module, tuple((path, adapter) for path in matching(targets, layers)))

    if init is None:
        sizes = {path: possible_sizes(path, modules) for path in layers}
        dense = [path for path in layers if sizes[path]]
        chosen = choose_layers(targets, dense, adapted, modules, f" Is that wrong? {TRACE_ADVICE}")
        if unclear := [path for path in chosen if len(sizes[path]) > 1]:
            raise ValueError(
                f"The parameters of {listed(unclear)} fit several kinds of layer. {TRACE_ADVICE}"
            )
        keys = jax.random.split(key, len(chosen))
        factors = {path: draw_factors(adapter, *sizes[path], keys[n]) for n, path in enumerate(chosen)}
    else:

        @jax.jit  # It computes the factors alone, and neither the model's outputs nor its weights.
        def traced_factors(key: PRNGKeyArray) -> dict[Path, Any]:
            traced = dict(_modules(init(model, key)["params"]))
            return {path: traced[path][kind] for path in layers if kind in traced.get(path, ())}

        factors = traced_factors(key)
        untargeted = set(layers) - set(matching(targets, layers))
        dense = [
            path
            for path in layers
            if path in factors or (path in untargeted and possible_sizes(path, modules))
        ]
        choose_layers(targets, dense, adapted, modules)

    added = unflatten_dict({(*path, kind): dict(child) for path, child in factors.items()})
    result = merge(params, {"params": added} if has_collections else added)
    return model, freeze(result) if isinstance(params, FrozenDict) else result


def _modules(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    yield path, tree
    for name, child in tree.items():
        if isinstance(child, Mapping) and not holds_factors(name, child):
            yield from _modules(child, (*path, name))
