"""A Linen module whose dense layers apply the factors that lie beside their kernels."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array

from medseg_nn.adapters.general import Sizes, adapt_general
from medseg_nn.adapters.shapes import parameter_shape
from medseg_nn.adapters.targets import Path, listed
from medseg_nn.dense import FACTOR_NAMES, AdaptedDense, Adapter, Factors, Kind, L3Dense
from medseg_nn.masks import Tree, holds_factors

Module = TypeVar("Module", bound=nn.Module)
# The adapter that each layer must have, and that `init` draws for it.
Plan = tuple[tuple[Path, Adapter], ...]

TRACE_ADVICE = "Give `add_adapters` a way to trace the model: `init=lambda model, key: model.init(key, x)`."
_DENSE_CALLS = [inspect.unwrap(layer.__call__) for layer in (nn.Dense, nn.DenseGeneral, AdaptedDense)]


def with_adapters(module: Module, plan: Plan) -> Module:
    """`module` as an instance of a subclass, so that it keeps its fields, its methods and its paths."""
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module) if field.init}
    original: type = type(module)
    return _adapted_class(original, plan)(**fields)


@functools.lru_cache(maxsize=256)  # Equal modules then compare equal, and `jit` compiles once for them.
def _adapted_class(original: Any, plan: Plan) -> Any:
    def adapting(method: Callable[..., Any], makes_scope: bool = False) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with _intercepting(() if makes_scope or self.scope is None else self.path, plan):
                return method(self, *args, **kwargs)

        return nn.nowrap(wrapper)

    def setup(self: nn.Module) -> None:
        original.setup(self)
        # A caller may go straight to a child, as in `model.bind(variables).encoder(x)`.
        for child in _bound_modules(vars(self)):
            if child.path[:-1] == self.path and not hasattr(type(child), "_applies_adapters"):
                object.__setattr__(child, "__class__", _adapted_class(child.__class__, ()))

    members: dict[str, Any] = {name: adapting(getattr(original, name)) for name in _own_methods(original)}
    # These take `method=Original.encode`, which would pass the overrides by.
    members |= {name: adapting(getattr(original, name), True) for name in ("apply", "init_with_output")}
    members |= {"setup": adapting(setup), "_applies_adapters": True, "__doc__": original.__doc__}
    return type(original.__name__, (original,), members)


def _own_methods(module_class: Any) -> list[str]:
    inherited = {*dir(nn.Module), *(field.name for field in dataclasses.fields(module_class))} - {"__call__"}
    return [
        name
        for name in dir(module_class)
        if name not in inherited and inspect.isfunction(inspect.getattr_static(module_class, name))
    ]


def _bound_modules(value: Any) -> Iterator[Any]:
    if isinstance(value, nn.Module) and value.scope is not None:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _bound_modules(item)


class _Interceptor:
    def __init__(self) -> None:
        self.planned: dict[Path, Adapter] = {}
        self.adapted: set[Path] = set()

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, layer = call(*args, **kwargs), context.module
        if context.method_name != "__call__" or layer.scope is None or _brings_own_adapter(layer):
            return output
        # By the function and not the class: a subclass may do more around `super().__call__`.
        if inspect.unwrap(context.orig_method.func) in _DENSE_CALLS:
            return self._adapt(layer, next(iter((*args, *kwargs.values()))), output)
        if layer.path in self.planned and layer.path not in self.adapted and _stored_factors(layer):
            raise ValueError(
                f"{listed([layer.path])} is a {type(layer).__name__}, not a dense layer, though its "
                f"parameters look like one's. Leave it out of `targets`. Or: {TRACE_ADVICE}"
            )
        return output

    def _adapt(self, layer: nn.Module, x: Array, output: Array) -> Array:
        stored, adapter = _stored_factors(layer), self.planned.get(layer.path)
        if not stored and not adapter:
            return output
        axes = np.ravel(getattr(layer, "axis", -1)).tolist()
        kernel = parameter_shape({"kernel": layer.get_variable("params", "kernel")}, "kernel")
        sizes = Sizes.of_kernel(kernel, len(axes), np.size(layer.features))
        if not stored and adapter and layer.is_mutable_collection("params"):
            stored = adapter.kind, Factors(adapter, name=adapter.kind, parent=layer)(*sizes)
        if not stored or not _fit(stored[1], sizes):
            raise ValueError(
                f"The parameters lack factors that fit {listed([layer.path])}. Pass those that "
                f"`add_adapters` returned. If these are they, it misread the layer. {TRACE_ADVICE}"
            )
        self.adapted.add(layer.path)
        return adapt_general(*stored, x, output, axes, len(sizes.stack))


def _brings_own_adapter(layer: nn.Module) -> bool:
    if isinstance(layer.parent, L3Dense):
        return True
    return isinstance(layer, L3Dense) or (isinstance(layer, AdaptedDense) and layer.adapter is not None)


def _stored_factors(layer: nn.Module) -> tuple[Kind, Tree] | None:
    for kind in FACTOR_NAMES:
        factors = nn.meta.unbox(layer.get_variable("params", kind))
        if factors and holds_factors(kind, factors):
            return kind, factors
    return None


def _fit(factors: Tree, sizes: Sizes) -> bool:
    return all(
        factor.shape[:-1] == (*sizes.stack, sizes.inputs)
        if name.startswith("a")
        else (*factor.shape[:-2], factor.shape[-1]) == (*sizes.stack, sizes.outputs)
        for name, factor in factors.items()
    )


_ACTIVE: contextvars.ContextVar[_Interceptor | None] = contextvars.ContextVar("interceptor", default=None)
# Part of the key of `jit`'s cache. Without it, `nn.jit` would reuse a trace of the original model.
_TRACING_FOR = jax.make_user_context()


@contextlib.contextmanager
def _intercepting(root: Path, plan: Plan) -> Iterator[None]:
    """Nested calls share the outermost one's interceptor, or a layer would be adapted once for each."""
    with contextlib.ExitStack() as stack:
        interceptor = _ACTIVE.get()
        if interceptor is None:
            interceptor = _Interceptor()
            stack.callback(_ACTIVE.reset, _ACTIVE.set(interceptor))
            stack.enter_context(nn.intercept_methods(interceptor))
        stack.callback(setattr, interceptor, "planned", interceptor.planned)
        interceptor.planned = interceptor.planned | {root + path: adapter for path, adapter in plan}
        stack.enter_context(_TRACING_FOR(frozenset(interceptor.planned.items())))
        yield
