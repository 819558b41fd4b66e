"""Where the decoder's two cross-attentions look."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from medseg_nn.attention import attention_weights, split_heads
from medseg_nn.masks import Tree
from vilmedsam_jax.model import ViLMedSAM


def decoder_attention(
    module: ViLMedSAM,
    variables: Tree,
    features: Float[Array, "b g g c"],
    maps: Float[Array, "b g g"] | None,
    region: Float[Array, "b g g"],
) -> list[Float[Array, "b g g"]]:
    """For each cross-attention, what every patch receives from the queries, weighted by `region`."""
    _, state = module.apply(
        variables,
        features,
        maps,
        method="decode",
        capture_intermediates=lambda layer, _: layer.name in ("query", "key"),
        mutable="intermediates",
    )
    layers, heads = state["intermediates"]["decoder"], module.config.decoder.heads

    def projected(index: int, part: str) -> Float[Array, "b heads n d"]:
        return split_heads(layers[f"attention_{index}"][part]["__call__"][0], heads)

    return [_received(projected(index, "query"), projected(index, "key"), region) for index in (1, 2)]


def _received(
    query: Float[Array, "b heads n d"], key: Float[Array, "b heads n d"], region: Float[Array, "b g g"]
) -> Float[Array, "b g g"]:
    """The mean over heads. One row of the grid asks at a time, so queries × keys is never held."""
    batch, rows, columns = region.shape

    def add_row(row: Array, total: Float[Array, "b n"]) -> Float[Array, "b n"]:
        weights = attention_weights(jax.lax.dynamic_slice_in_dim(query, row * columns, columns, 2), key)
        return total + jnp.einsum("bq,bqk->bk", region[:, row], weights.mean(1))

    return jax.lax.fori_loop(0, rows, add_row, jnp.zeros((batch, rows * columns))).reshape(region.shape)
