"""Flash attention (Dao, 2023) on a GPU, adding a `GridBias`'s row and column terms to each tile of scores.

A tile of keys is one or more whole rows of the grid, so every tile has the same column terms.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from medseg_nn.kernels.tiles import SMALLEST_SIDE, Axis, Ref, launch, load, padded, product, span, store

_KEYS, _WIDEST_GRID, _WIDEST_HEAD = 64, 64, 128
_EXCLUDED = -1e30
_Arrays = tuple[Array, ...]


def flash_attention(
    query: Float[Array, "*batch q d"],
    key: Float[Array, "*batch k d"],
    value: Float[Array, "*batch k e"],
    bias: tuple[Float[Array, "*batch q rows"], Float[Array, "*batch q columns"]] | None,
) -> Float[Array, "*batch q e"]:
    """`softmax(Q Kᵀ + bias) V`, with reverse-mode gradients."""
    widest, columns = max(query.shape[-1], value.shape[-1]), bias[1].shape[-1] if bias else 0
    if widest > _WIDEST_HEAD or columns > _WIDEST_GRID:
        raise NotImplementedError(
            f"It takes heads of up to {_WIDEST_HEAD} channels, and grids of up to {_WIDEST_GRID} columns."
        )
    # A program reads the terms of one row for many queries, so those must lie side by side.
    terms = (bias[0].mT.astype(jnp.float32), bias[1].astype(jnp.float32)) if bias else ()
    heads = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), (query, key, value, terms))
    return _attend(*heads).reshape(*query.shape[:-1], -1)


class _Tiling(NamedTuple):
    """Keys lie on a grid of `height` × `width`. Without a bias, that is only their tiles."""

    queries: int
    keys: int
    height: int
    width: int

    @classmethod
    def of(cls, query: Array, key: Array, terms: _Arrays) -> "_Tiling":
        width = terms[1].shape[2] if terms else _KEYS
        return cls(query.shape[1], key.shape[1], pl.cdiv(key.shape[1], width), width)

    @property
    def rows_per_tile(self) -> int:
        return _KEYS // padded(self.width)

    @property
    def key_tiles(self) -> int:
        return pl.cdiv(self.height, self.rows_per_tile)

    def slots(self) -> tuple[Array, Axis]:
        """The row within its tile, and the column, of each of a tile's keys."""
        slot, pitch = jnp.arange(_KEYS, dtype=jnp.int32), padded(self.width)
        column = slot % pitch
        return slot // pitch, Axis(column, column < self.width if pitch > self.width else None)

    def keys_of(self, tile: Array) -> Axis:
        row, columns = self.slots()
        index = (tile * self.rows_per_tile + row) * self.width + columns.index
        if self.key_tiles * _KEYS == self.keys:
            return Axis(index)
        valid = (columns.index < self.width) & (index < self.keys)
        return Axis(jnp.where(valid, index, self.keys), valid)

    def column_terms(self, refs: tuple[Ref, ...], head: Array, queries: Axis) -> Array | None:
        return load(refs[1], head, queries, self.slots()[1]) if refs else None

    def scores(
        self,
        products: Array,
        refs: tuple[Ref, ...],
        columns: Array | None,
        head: Array,
        queries: Axis,
        tile: Array,
    ) -> Float[Array, "q k"]:
        if columns is not None:
            rows = None
            for row in range(self.rows_per_tile):
                on_grid = jnp.minimum(tile * self.rows_per_tile + row, self.height - 1)
                term = load(refs[0], head, on_grid, queries)[:, None]
                rows = term if rows is None else jnp.where(self.slots()[0][None] == row, term, rows)
            products += columns + rows
        valid = self.keys_of(tile).valid
        return products if valid is None else jnp.where(valid[None], products, _EXCLUDED)


def _pieces(width: int) -> list[Axis]:
    """A head's channels in powers of two. ViT-H's 80 are 64 and 16, where one tile would be 128."""
    first = padded(width) // 2
    if first < SMALLEST_SIDE or padded(width - first) == first:
        return [span(0, padded(width), width)]
    return [span(0, first, first), span(0, padded(width - first), width - first).shifted(first)]


def _read(ref: Ref, head: Array, tokens: Axis) -> list[Array]:
    return [load(ref, head, tokens, piece) for piece in _pieces(ref.shape[2])]


def _write(ref: Ref, pieces: list[Array], head: Array, tokens: Axis) -> None:
    for value, piece in zip(pieces, _pieces(ref.shape[2]), strict=True):
        store(ref, value, head, tokens, piece)


def _zeros(ref: Ref, tokens: int) -> list[Array]:
    return [jnp.zeros((tokens, len(piece.index)), jnp.float32) for piece in _pieces(ref.shape[2])]


def _inner_products(xs: list[Array], ys: list[Array]) -> Array:
    first, *rest = (product(x, y.T, x.dtype) for x, y in zip(xs, ys, strict=True))
    return sum(rest, first)


def _add_products(sums: list[Array], weights: Array, pieces: list[Array]) -> list[Array]:
    return [total + product(weights, piece, piece.dtype) for total, piece in zip(sums, pieces, strict=True)]


@jax.custom_vjp
def _attend(query: Array, key: Array, value: Array, terms: _Arrays) -> Array:
    return _forward(query, key, value, terms)[0]


@jax.jit
def _forward(query: Array, key: Array, value: Array, terms: _Arrays) -> tuple[Array, Any]:
    tiling = _Tiling.of(query, key, terms)
    side = 128 if tiling.queries > 256 else 64

    def body(refs: Any, results: tuple[Ref, ...]) -> None:
        (query_ref, key_ref, value_ref, term_refs), (attended_ref, log_total_ref) = refs, results
        queries, head = span(pl.program_id(0), side, tiling.queries), pl.program_id(1)
        query, columns = _read(query_ref, head, queries), tiling.column_terms(term_refs, head, queries)

        def attend(tile: Array, carry: Any) -> Any:
            (attended, highest, total), keys = carry, tiling.keys_of(tile)
            products = _inner_products(query, _read(key_ref, head, keys))
            scores = tiling.scores(products, term_refs, columns, head, queries, tile)
            raised = jnp.maximum(highest, scores.max(1))
            weights, decay = jnp.exp(scores - raised[:, None]), jnp.exp(highest - raised)
            attended = _add_products(
                [x * decay[:, None] for x in attended], weights, _read(value_ref, head, keys)
            )
            return attended, raised, total * decay + weights.sum(1)

        start = _zeros(value_ref, side), jnp.full(side, _EXCLUDED, jnp.float32), jnp.zeros(side, jnp.float32)
        attended, highest, total = jax.lax.fori_loop(0, tiling.key_tiles, attend, start)
        _write(attended_ref, [x * (1 / total)[:, None] for x in attended], head, queries)
        store(log_total_ref, highest + jnp.log(total), head, queries)

    results = (
        jax.ShapeDtypeStruct((*query.shape[:2], value.shape[2]), value.dtype),
        jax.ShapeDtypeStruct(query.shape[:2], jnp.float32),
    )
    operands, grid = (query, key, value, terms), (pl.cdiv(tiling.queries, side), len(query))
    attended, log_total = launch(
        body, "attention_forward", grid, operands, results, warps=side // 16, stages=3
    )
    return attended, (operands, attended, log_total)


@jax.jit
def _backward(kept: Any, dattended: Array) -> Any:
    (query, key, value, terms), attended, log_total = kept
    tiling, side = _Tiling.of(query, key, terms), 64
    # The softmax's gradient needs each query's mean of `dweights`, which is this.
    means = (dattended.astype(jnp.float32) * attended).sum(-1)

    def query_side(refs: Any, head: Array, queries: Axis) -> Any:
        query_ref, _, _, term_refs, dattended_ref, log_total_ref, means_ref = refs
        statistics = (load(ref, head, queries)[:, None] for ref in (log_total_ref, means_ref))
        columns = tiling.column_terms(term_refs, head, queries)
        return _read(query_ref, head, queries), _read(dattended_ref, head, queries), columns, *statistics

    def differentiate(
        refs: Any, head: Array, queries: Axis, tile: Array, own: Any, key: Any, value: Any
    ) -> Any:
        query, dattended, columns, log_total, means = own
        scores = tiling.scores(_inner_products(query, key), refs[3], columns, head, queries, tile)
        weights = jnp.exp(scores - log_total)
        return weights, weights * (_inner_products(dattended, value) - means)

    def to_queries(refs: Any, results: Any) -> None:
        queries, head = span(pl.program_id(0), side, tiling.queries), pl.program_id(1)
        own, (dquery_ref, dterm_refs) = query_side(refs, head, queries), results

        def accumulate(tile: Array, sums: Any) -> Any:
            key, value = (_read(ref, head, tiling.keys_of(tile)) for ref in refs[1:3])
            _, dscores = differentiate(refs, head, queries, tile, own, key, value)
            for row in range(tiling.rows_per_tile if terms else 0):
                of_row = jnp.where(tiling.slots()[0][None] == row, dscores, 0)
                store(dterm_refs[0], of_row.sum(1), head, tile * tiling.rows_per_tile + row, queries)
            return _add_products(sums[0], dscores, key), sums[1] + dscores if terms else None

        start = _zeros(dquery_ref, side), jnp.zeros((side, _KEYS), jnp.float32) if terms else None
        dquery, dslots = jax.lax.fori_loop(0, tiling.key_tiles, accumulate, start)
        _write(dquery_ref, dquery, head, queries)
        if terms:
            dcolumns = dslots.reshape(side, tiling.rows_per_tile, -1).sum(1)
            store(dterm_refs[1], dcolumns, head, queries, span(0, padded(tiling.width), tiling.width))

    def to_keys(refs: Any, results: tuple[Ref, ...]) -> None:
        tile, head = pl.program_id(0), pl.program_id(1)
        key, value = (_read(ref, head, tiling.keys_of(tile)) for ref in refs[1:3])

        def accumulate(number: Array, sums: Any) -> Any:
            queries = span(number, side, tiling.queries)
            query, dattended, *_ = own = query_side(refs, head, queries)
            weights, dscores = (
                x.astype(query[0].dtype).T for x in differentiate(refs, head, queries, tile, own, key, value)
            )
            return _add_products(sums[0], dscores, query), _add_products(sums[1], weights, dattended)

        start = tuple(_zeros(ref, _KEYS) for ref in results)
        sums = jax.lax.fori_loop(0, pl.cdiv(tiling.queries, side), accumulate, start)
        for ref, pieces in zip(results, sums, strict=True):
            _write(ref, pieces, head, tiling.keys_of(tile))

    def like(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    operands, heads = (query, key, value, terms, dattended, log_total, means), len(query)
    whole_tiles = (heads, tiling.key_tiles * tiling.rows_per_tile, tiling.queries)
    results = like(query), (jax.ShapeDtypeStruct(whole_tiles, jnp.float32), like(terms[1])) if terms else ()
    grid = pl.cdiv(tiling.queries, side), heads
    dquery, dterms = launch(to_queries, "attention_to_queries", grid, operands, results, warps=4, stages=2)
    grid = tiling.key_tiles, heads
    dkey, dvalue = launch(
        to_keys, "attention_to_keys", grid, operands, (like(key), like(value)), warps=4, stages=2
    )
    return dquery, dkey, dvalue, (dterms[0][:, : tiling.height], dterms[1]) if terms else ()


_attend.defvjp(_forward, _backward)
