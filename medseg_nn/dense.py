"""Dense layers with low-rank adapters.

An adapter's factors live in a child named `l3` or `lora`, beside `kernel` and `bias`, so adding one
leaves the paths of pretrained weights as they were.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn.kernels import Backend, unless_refused
from medseg_nn.parameters import parameter
from medseg_nn.per_device import per_device
from medseg_nn.products import fence_on_gpu, thin_product

Kind = Literal["l3", "lora"]
# In the order of their random draws.
FACTOR_NAMES: dict[Kind, tuple[str, ...]] = {
    "l3": ("a_gamma", "b_gamma", "a_beta", "b_beta"),
    "lora": ("a", "b"),
}


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Which low-rank adapter a projection carries. L³ has a kernel on the `triton` back end."""

    kind: Kind = "l3"
    rank: int = 8
    backend: Backend = "portable"


class Base(NamedTuple):
    """`x W0 + b0`. Without a kernel it is the first `features` channels of `x`, filled up with zeros."""

    features: int
    kernel: Float[Array, "i o"] | None = None
    bias: Float[Array, "o"] | None = None

    def __call__(self, x: Float[Array, "n i"]) -> Float[Array, "n o"]:
        if self.kernel is None:
            return jnp.pad(x[:, : self.features], ((0, 0), (0, max(self.features - x.shape[1], 0))))
        y = x @ self.kernel.astype(x.dtype)
        return y if self.bias is None else y + self.bias.astype(x.dtype)


class Factors(nn.Module):
    """Declares an adapter's factors: each A is `inputs × rank` and random, each B `rank × outputs` and zero.

    `stack` gives them leading axes, for as many independent adapters.
    """

    adapter: Adapter
    param_dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, inputs: int, outputs: int, stack: tuple[int, ...] = ()) -> dict[str, Array]:
        kind, rank = self.adapter.kind, self.adapter.rank
        if kind == "l3":
            random = nn.initializers.normal(1e-3)
        else:  # As in a PyTorch linear layer.
            random = nn.initializers.variance_scaling(
                1 / 3, "fan_in", "uniform", batch_axis=range(len(stack))
            )
        down, up = (random, (*stack, inputs, rank)), (nn.initializers.zeros, (*stack, rank, outputs))
        factors = {}
        for name in FACTOR_NAMES[kind]:
            init, shape = down if name.startswith("a") else up
            factors[name] = parameter(self, name, functools.partial(init, dtype=self.param_dtype), shape)
        return factors


def adapt(
    kind: Kind, factors: Mapping[str, Array], x: Float[Array, "n i"], base: Float[Array, "n o"]
) -> Float[Array, "n o"]:
    """The output of a layer that gives `base` for `x` without its adapter."""
    if kind == "l3":
        return _modulate(x, base, *(factors[name] for name in FACTOR_NAMES[kind]))
    return base + _low_rank(x, factors["a"].astype(x.dtype), factors["b"].astype(x.dtype))


@jax.jit
def _modulate(x: Array, base: Array, a_gamma: Array, b_gamma: Array, a_beta: Array, b_beta: Array) -> Array:
    """The Lean Linear Layer's modulation (equations 3 to 5): `(1 + γ(x)) ⊙ base + β(x)`."""
    # One product reads x once for both terms.
    low = thin_product(x, jnp.concatenate([a_gamma, a_beta], axis=1).astype(x.dtype))
    gamma = thin_product(low[:, : len(b_gamma)], b_gamma.astype(x.dtype))
    beta = thin_product(low[:, len(b_gamma) :], b_beta.astype(x.dtype))
    # Multiplied out, because bfloat16 would round 1 + γ to 1 while γ is small.
    return base + (gamma * base + beta)


@jax.jit
def _low_rank(x: Float[Array, "n i"], a: Float[Array, "i r"], b: Float[Array, "r o"]) -> Float[Array, "n o"]:
    """Unscaled LoRA's term, `x A B`."""
    # XLA would append a factor to the base's matrix in every step, at a width that suits no tensor core.
    return fence_on_gpu(thin_product(thin_product(fence_on_gpu(x), a), b))


def _fused_l3(factors: Mapping[str, Array], x: Float[Array, "n i"], base: Base) -> Float[Array, "n o"]:
    from medseg_nn.kernels.l3 import l3

    kernel = jnp.eye(x.shape[-1], base.features, dtype=x.dtype) if base.kernel is None else base.kernel
    bias = jnp.zeros(base.features) if base.bias is None else base.bias
    return per_device(l3, (x,), kernel, bias, *(factors[name] for name in FACTOR_NAMES["l3"]))


class AdaptedDense(nn.Module):
    """A dense layer with an optional adapter; without one, it has `flax.linen.Dense`'s parameters.

    With `identity` there is no kernel or bias: the base is the input's first `features` channels,
    filled up with zeros if it has fewer.
    """

    features: int
    adapter: Adapter | None = None
    use_bias: bool = True
    identity: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch i"]) -> Float[Array, "*batch o"]:
        width = x.shape[-1]
        # XLA's CPU products and their gradients are far faster on two-dimensional operands.
        tokens = x.reshape(-1, width).astype(self.dtype)
        kernel = bias = None
        if not self.identity:
            kernel = parameter(self, "kernel", nn.initializers.lecun_normal(), (width, self.features))
            bias = parameter(self, "bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        base = Base(self.features, kernel, bias)
        shape = (*x.shape[:-1], self.features)
        if self.adapter is None:
            return base(tokens).reshape(shape)
        factors = Factors(self.adapter, name=self.adapter.kind)(width, self.features)
        if (self.adapter.kind, self.adapter.backend) == ("l3", "triton"):
            with unless_refused("L³ layer", self.adapter.backend):
                return _fused_l3(factors, tokens, base).reshape(shape)
        return adapt(self.adapter.kind, factors, tokens, base(tokens)).reshape(shape)

    def at_zero(self) -> Float[Array, "o"]:
        """What an all-zero token projects to. Adapters vanish there, which leaves the bias."""
        bias = self.get_variable("params", "bias", jnp.zeros(self.features))
        return bias.astype(self.dtype)


class L3Dense(nn.Module):
    """The Lean Linear Layer: `y = (1 + x Ag Bg) ⊙ (x W0 + b0) + x Ab Bb`.

    It takes the place of `flax.linen.Dense` and starts out equal to it (L³-PT). It has that layer's keyword
    arguments, dtype rules and automatic name (`Dense_0`), so pretrained weights keep their paths.
    `trainable_mask` selects its four factors.

    Args:
        features: The width of the output.
        rank: The inner width of the factors.
        identity: Have no kernel or bias, and start out equal to the input (L³-ID).
        backend: `"triton"` for the fused GPU kernel.
        param_dtype: The dtype of the factors too.
        precision: Like `dot_general`, it governs `x W0` alone.

    Example:
        >>> y, variables = L3Dense(64, rank=4).init_with_output(jax.random.key(0), jnp.ones((8, 16)))
    """

    features: int
    rank: int = 8
    use_bias: bool = True
    identity: bool = False
    dtype: DTypeLike | None = None
    backend: Backend = "portable"
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    bias_init: nn.initializers.Initializer = nn.initializers.zeros
    promote_dtype: Callable[..., Any] = promote_dtype
    dot_general: Callable[..., Array] | None = None
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, inputs: Float[Array, "*batch i"]) -> Float[Array, "*batch o"]:
        width, shape = inputs.shape[-1], (*inputs.shape[:-1], self.features)
        tokens = inputs.reshape(-1, width)
        factors = Factors(Adapter("l3", self.rank), self.param_dtype, name="l3")(width, self.features)
        if self.identity:
            tokens, _ = self.promote_dtype(tokens, factors["a_gamma"], dtype=self.dtype)
            y = Base(self.features)(tokens)
        else:
            dense = nn.Dense(**{name: getattr(self, name) for name in _DENSE_OPTIONS})
            nn.share_scope(self, dense)
            y = dense(tokens)
        tokens = tokens.astype(y.dtype)
        if self.backend == "triton":
            with unless_refused("L³ layer", self.backend):
                if self.precision or self.dot_general or self.dot_general_cls:
                    raise NotImplementedError("The kernel takes no `precision` or `dot_general`.")
                # The kernel has its own `x W0`, and `jit` drops the one above.
                weights = nn.meta.unbox([self.get_variable("params", name) for name in ("kernel", "bias")])
                return _fused_l3(factors, tokens, Base(self.features, *weights)).reshape(shape)
        return adapt("l3", factors, tokens, y).reshape(shape)


_DENSE_OPTIONS = [
    field.name
    for field in dataclasses.fields(nn.Dense)
    if field.name not in ("parent", "name") and field.name in L3Dense.__annotations__
]

# Flax numbers unnamed layers by their class's name. Under another, a swap for `nn.Dense` would move this
# layer's weights and renumber every later one.
L3Dense.__name__ = "Dense"
