"""Dense layers with low-rank adapters.

An adapter's factors live in a child named `l3` or `lora`, beside `kernel` and `bias`, so adding one
leaves the paths of pretrained weights as they were.
"""

import dataclasses
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn.kernels import Backend, unless_refused
from medseg_nn.parameters import parameter
from medseg_nn.per_device import per_device
from medseg_nn.products import fence_on_gpu, thin_product

ADAPTER_NAMES = ("l3", "lora")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Which low-rank adapter a projection carries. L³ has a kernel on the `triton` back end."""

    kind: Literal["l3", "lora"] = "l3"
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


class L3Factors(nn.Module):
    """The Lean Linear Layer's modulation (equations 3 to 5): `(1 + γ(x)) ⊙ base + β(x)`."""

    adapter: Adapter

    @nn.compact
    def __call__(self, x: Float[Array, "n i"], base: Base) -> Float[Array, "n o"]:
        down, up = (x.shape[-1], self.adapter.rank), (self.adapter.rank, base.features)
        a_gamma = parameter(self, "a_gamma", nn.initializers.normal(1e-3), down)
        b_gamma = parameter(self, "b_gamma", nn.initializers.zeros, up)
        a_beta = parameter(self, "a_beta", nn.initializers.normal(1e-3), down)
        b_beta = parameter(self, "b_beta", nn.initializers.zeros, up)

        if self.adapter.backend == "triton":
            with unless_refused("L³ layer", self.adapter.backend):
                from medseg_nn.kernels.l3 import l3

                kernel = (
                    jnp.eye(down[0], base.features, dtype=x.dtype) if base.kernel is None else base.kernel
                )
                bias = jnp.zeros(base.features) if base.bias is None else base.bias
                return per_device(l3, (x,), kernel, bias, a_gamma, b_gamma, a_beta, b_beta)
        return _modulate(x, base(x), a_gamma, b_gamma, a_beta, b_beta)


@jax.jit
def _modulate(x: Array, base: Array, a_gamma: Array, b_gamma: Array, a_beta: Array, b_beta: Array) -> Array:
    # One product reads x once for both terms.
    low = thin_product(x, jnp.concatenate([a_gamma, a_beta], axis=1).astype(x.dtype))
    gamma = thin_product(low[:, : len(b_gamma)], b_gamma.astype(x.dtype))
    beta = thin_product(low[:, len(b_gamma) :], b_beta.astype(x.dtype))
    # Multiplied out, because bfloat16 would round 1 + γ to 1 while γ is small.
    return base + (gamma * base + beta)


class LoRAFactors(nn.Module):
    """Unscaled LoRA: `base + x A B`, with A drawn as in a PyTorch linear layer and B zero."""

    adapter: Adapter

    @nn.compact
    def __call__(self, x: Float[Array, "n i"], base: Base) -> Float[Array, "n o"]:
        kaiming = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        a = parameter(self, "a", kaiming, (x.shape[-1], self.adapter.rank))
        b = parameter(self, "b", nn.initializers.zeros, (self.adapter.rank, base.features))
        return base(x) + _low_rank(x, a.astype(x.dtype), b.astype(x.dtype))


@jax.jit
def _low_rank(x: Float[Array, "n i"], a: Float[Array, "i r"], b: Float[Array, "r o"]) -> Float[Array, "n o"]:
    # XLA would append a factor to the base's matrix in every step, at a width that suits no tensor core.
    return fence_on_gpu(thin_product(thin_product(fence_on_gpu(x), a), b))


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
        if self.adapter is None:
            y = base(tokens)
        else:
            factors = {"l3": L3Factors, "lora": LoRAFactors}[self.adapter.kind]
            y = factors(self.adapter, name=self.adapter.kind)(tokens, base)
        return y.reshape(*x.shape[:-1], self.features)

    def at_zero(self) -> Float[Array, "o"]:
        """What an all-zero token projects to. Adapters vanish there, which leaves the bias."""
        bias = self.get_variable("params", "bias", jnp.zeros(self.features))
        return bias.astype(self.dtype)


class L3Dense(nn.Module):
    """The Lean Linear Layer: `y = (1 + x Ag Bg) ⊙ (x W0 + b0) + x Ab Bb`.

    It takes the place of `flax.linen.Dense` and starts out equal to it (L³-PT), or, with `identity`,
    equal to its input (L³-ID). `trainable_mask` selects its four factors.
    """

    features: int
    rank: int = 8
    use_bias: bool = True
    identity: bool = False
    dtype: DTypeLike = jnp.float32
    backend: Backend = "portable"

    @nn.compact
    def __call__(self, x: Float[Array, "*batch i"]) -> Float[Array, "*batch o"]:
        dense = AdaptedDense(
            self.features, Adapter("l3", self.rank, self.backend), self.use_bias, self.identity, self.dtype
        )
        nn.share_scope(self, dense)
        return dense(x)
