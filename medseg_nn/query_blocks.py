"""Working through queries a block at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Shaped

from medseg_nn.per_device import per_device

QUERY_BLOCK = 256


def map_query_blocks(
    attend: Callable[..., Array],
    per_query: tuple[PyTree[Shaped[Array, "*batch q _"]], ...],
    shared: tuple[Shaped[Array, "*batch _ _"], ...],
) -> Float[Array, "*batch q e"]:
    """`attend(*per_query, *shared)`, a block of queries at a time.

    The backward pass recomputes each block, so nothing the size of queries × keys is ever held.
    """
    count = per_query[0].shape[-2]
    if count <= QUERY_BLOCK:
        return attend(*per_query, *shared)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -count % QUERY_BLOCK), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], -1, QUERY_BLOCK, x.shape[-1]), -3, 0)

    def all_heads(per_query: tuple[Array, ...], shared: tuple[Array, ...]) -> Array:
        recomputed = jax.checkpoint(attend, prevent_cse=False)
        blocks = jax.lax.map(lambda block: recomputed(*block, *shared), jax.tree.map(split, per_query))
        blocks = jnp.moveaxis(blocks, 0, -3)
        return blocks.reshape(*blocks.shape[:-3], -1, blocks.shape[-1])[..., :count, :]

    def head_by_head(*operands: tuple[Array, ...]) -> Array:
        heads = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), operands)
        return jax.lax.map(lambda head: all_heads(*head), heads).reshape(*operands[0][0].shape[:-1], -1)

    # One head's block of scores fits a CPU's cache; an accelerator wants all the work it can get.
    by_platform = functools.partial(jax.lax.platform_dependent, cpu=head_by_head, default=all_heads)
    if per_query[0].ndim == 2:
        return all_heads(per_query, shared)
    return per_device(by_platform, (per_query, shared))
