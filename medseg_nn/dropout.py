"""Dropout and stochastic depth. Both draw from the RNG stream "dropout", and at a rate of 0 draw nothing."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def dropout(module: nn.Module, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Zero each value with probability `rate`, and scale the others to keep the mean."""
    return _drop(module, x, rate, x.shape)


def drop_path(module: nn.Module, branch: Float[Array, "b *shape"], rate: float) -> Float[Array, "b *shape"]:
    """Stochastic depth (Huang et al., 2016): dropout of an example's whole residual branch."""
    return _drop(module, branch, rate, branch.shape[:1] + (1,) * (branch.ndim - 1))


def drop_path_rates(last: float, blocks: int) -> list[float]:
    """Each block's rate, rising linearly from 0 to `last`. A lone block counts as the last."""
    return np.linspace(last, 0, blocks)[::-1].tolist()


def check_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, not {rate}.")


def _drop(module: nn.Module, x: Array, rate: float, mask_shape: tuple[int, ...]) -> Array:
    if not rate:
        return x
    kept = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, mask_shape)
    return jnp.where(kept, x / (1 - rate), 0)
