"""Normalisation with PyTorch's conventions, computed in float32 and returned in the input's type."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class LayerNorm(nn.Module):
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*batch c"]) -> Float[Array, "*batch c"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        centred = x.astype(jnp.float32) - x.mean(-1, keepdims=True, dtype=jnp.float32)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        return (centred * jax.lax.rsqrt(variance + self.epsilon) * scale + bias).astype(x.dtype)


class BatchNorm(nn.Module):
    """Unlike Flax's, it keeps the unbiased variance, so running statistics follow PyTorch's."""

    momentum: float = 0.1
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Float[Array, "*batch c"], *, train: bool) -> Float[Array, "*batch c"]:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)

        count = math.prod(x.shape[:-1])
        samples = x.reshape(count, *shape).astype(jnp.float32)
        mean, variance = running_mean.value, running_variance.value
        if train:
            mean = samples.mean(0)
            variance = jnp.square(samples - mean).mean(0)
            if not self.is_initializing():
                unbiased = variance * (count / max(count - 1, 1))
                running_mean.value += self.momentum * (mean - running_mean.value)
                running_variance.value += self.momentum * (unbiased - running_variance.value)
        normed = (samples - mean) * (jax.lax.rsqrt(variance + self.epsilon) * scale) + bias
        return normed.reshape(x.shape).astype(x.dtype)
