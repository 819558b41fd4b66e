"""Flash attention (Dao, 2023) on a GPU, adding a `GridBias`'s row and column terms to each tile of scores.

A tile of keys is one or more whole rows of the grid, so every tile has the same column terms.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from medseg_nn.kernels.tiles import SMALLEST_SIDE, Axis, Ref, launch, load, padded, product, span, store

_WIDEST_GRID, _WIDEST_HEAD = 64, 128
# Of a tile. A sequence as short as SAM's windows is walked in half steps, which overhang and spill less.
_SIDE, _SHORT = 64, 256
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
    """Keys lie on a grid of `height` × `width`. Without a bias, that is only their tiles.

    Warps share a tile by its first axis, so that one holds the tokens whose results a program sums.
    """

    keys: int
    height: int
    width: int
    keys_per_tile: int
    keys_first: bool

    @classmethod
    def of(cls, key: Array, terms: _Arrays, keys_first: bool = False) -> "_Tiling":
        keys = key.shape[1]
        per_tile = _SIDE if keys_first else _step(keys)
        width = terms[1].shape[2] if terms else per_tile
        return cls(keys, pl.cdiv(keys, width), width, max(per_tile, padded(width)), keys_first)

    @property
    def rows_per_tile(self) -> int:
        return self.keys_per_tile // padded(self.width)

    @property
    def key_tiles(self) -> int:
        return pl.cdiv(self.height, self.rows_per_tile)

    def by_query(self, x: Float[Array, "q"]) -> Array:
        return x[None] if self.keys_first else x[:, None]

    def by_key(self, x: Float[Array, "k"]) -> Array:
        return x[:, None] if self.keys_first else x[None]

    def pairs(self, of_queries: list[Array], of_keys: list[Array]) -> Array:
        """The inner product of each query's vector with each key's."""
        sides = (of_keys, of_queries) if self.keys_first else (of_queries, of_keys)
        first, *rest = (product(x, y.T, x.dtype) for x, y in zip(*sides, strict=True))
        return sum(rest, first)

    def slots(self) -> tuple[Array, Axis]:
        """The row within its tile, and the column, of each of a tile's keys."""
        slot, pitch = jnp.arange(self.keys_per_tile, dtype=jnp.int32), padded(self.width)
        column = slot % pitch
        return slot // pitch, Axis(column, column < self.width if pitch > self.width else None)

    def keys_of(self, tile: Array) -> Axis:
        row, columns = self.slots()
        index = (tile * self.rows_per_tile + row) * self.width + columns.places
        if self.key_tiles * self.keys_per_tile == self.keys:
            return Axis(index)
        valid = (columns.places < self.width) & (index < self.keys)
        return Axis(jnp.where(valid, index, self.keys), valid)

    def column_terms(self, refs: tuple[Ref, ...], head: Array, queries: Axis) -> Array | None:
        if not refs:
            return None
        terms = load(refs[1], head, queries, self.slots()[1])
        return terms.T if self.keys_first else terms

    def scores(
        self,
        products: Array,
        refs: tuple[Ref, ...],
        columns: Array | None,
        head: Array,
        queries: Axis,
        tile: Array,
    ) -> Array:
        if columns is not None:

            def row_term(row: int) -> Array:
                on_grid = jnp.minimum(tile * self.rows_per_tile + row, self.height - 1)
                return self.by_query(load(refs[0], head, on_grid, queries))

            rows = row_term(0)
            for row in range(1, self.rows_per_tile):
                rows = jnp.where(self.by_key(self.slots()[0]) == row, row_term(row), rows)
            products += columns + rows
        valid = self.keys_of(tile).valid
        return products if valid is None else jnp.where(self.by_key(valid), products, _EXCLUDED)


def _step(length: int) -> int:
    return _SIDE if length > _SHORT else _SIDE // 2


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
    return [jnp.zeros((tokens, len(piece.places)), jnp.float32) for piece in _pieces(ref.shape[2])]


def _add_products(sums: list[Array], weights: Array, pieces: list[Array]) -> list[Array]:
    return [total + product(weights, piece, piece.dtype) for total, piece in zip(sums, pieces, strict=True)]


@jax.custom_vjp
def _attend(query: Array, key: Array, value: Array, terms: _Arrays) -> Array:
    return _forward(query, key, value, terms)[0]


@jax.jit
def _forward(query: Array, key: Array, value: Array, terms: _Arrays) -> tuple[Array, Any]:
    tiling, count = _Tiling.of(key, terms), query.shape[1]
    side = 2 * _step(count)

    def body(refs: Any, results: tuple[Ref, ...]) -> None:
        (query_ref, key_ref, value_ref, term_refs), (attended_ref, log_total_ref) = refs, results
        queries, head = span(pl.program_id(0), side, count), pl.program_id(1)
        query, columns = _read(query_ref, head, queries), tiling.column_terms(term_refs, head, queries)

        def attend(tile: Array, carry: Any) -> Any:
            (attended, highest, total), keys = carry, tiling.keys_of(tile)
            products = tiling.pairs(query, _read(key_ref, head, keys))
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
    operands, grid = (query, key, value, terms), (pl.cdiv(count, side), len(query))
    attended, log_total = launch(
        body, "attention_forward", grid, operands, results, warps=side // 16, stages=3
    )
    return attended, (operands, attended, log_total)


@jax.jit
def _backward(kept: Any, dattended: Array) -> Any:
    (query, key, value, terms), attended, log_total = kept
    # The softmax's gradient needs each query's mean of `dweights`, which is this.
    means = (dattended.astype(jnp.float32) * attended).sum(-1)
    inputs = _Inputs(query, key, value, terms, dattended, log_total, means)
    dquery, dterms = _backward_to_queries(inputs)
    return dquery, *_backward_to_keys(inputs), dterms


class _Inputs(NamedTuple):
    """Of the backward kernels: arrays outside them, and references within."""

    query: Ref
    key: Ref
    value: Ref
    terms: tuple[Ref, ...]
    dattended: Ref
    log_total: Ref
    means: Ref

    def of_queries(self, head: Array, queries: Axis) -> Any:
        vectors = (_read(ref, head, queries) for ref in (self.query, self.dattended))
        return *vectors, *(load(ref, head, queries) for ref in (self.log_total, self.means))

    def of_keys(self, head: Array, keys: Axis) -> Any:
        return tuple(_read(ref, head, keys) for ref in (self.key, self.value))

    def differentiate(
        self, tiling: _Tiling, head: Array, queries: Axis, tile: Array, of_queries: Any, of_keys: Any
    ) -> tuple[Array, Array]:
        """A tile's weights, and the gradient of its scores."""
        (query, dattended, log_total, means), (key, value) = of_queries, of_keys
        columns = tiling.column_terms(self.terms, head, queries)  # Held across tiles, they would spill.
        scores = tiling.scores(tiling.pairs(query, key), self.terms, columns, head, queries, tile)
        weights = jnp.exp(scores - tiling.by_query(log_total))
        return weights, weights * (tiling.pairs(dattended, value) - tiling.by_query(means))


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _backward_to_queries(inputs: _Inputs) -> tuple[Array, _Arrays]:
    tiling, (heads, count, _), biased = _Tiling.of(inputs.key, inputs.terms), inputs.query.shape, inputs.terms

    def body(refs: _Inputs, results: Any) -> None:
        queries, head = span(pl.program_id(0), _SIDE, count), pl.program_id(1)
        own, (dquery_ref, dterm_refs) = refs.of_queries(head, queries), results

        def accumulate(tile: Array, sums: Any) -> Any:
            key, _ = others = refs.of_keys(head, tiling.keys_of(tile))
            _, dscores = refs.differentiate(tiling, head, queries, tile, own, others)
            for row in range(tiling.rows_per_tile if biased else 0):
                of_row = jnp.where(tiling.slots()[0][None] == row, dscores, 0)
                store(dterm_refs[0], of_row.sum(1), head, tile * tiling.rows_per_tile + row, queries)
            return _add_products(sums[0], dscores, key), sums[1] + dscores if biased else None

        dslots = jnp.zeros((_SIDE, tiling.keys_per_tile), jnp.float32) if biased else None
        dquery, dslots = jax.lax.fori_loop(
            0, tiling.key_tiles, accumulate, (_zeros(dquery_ref, _SIDE), dslots)
        )
        _write(dquery_ref, dquery, head, queries)
        if biased:
            dcolumns = dslots.reshape(_SIDE, tiling.rows_per_tile, -1).sum(1)
            store(dterm_refs[1], dcolumns, head, queries, span(0, padded(tiling.width), tiling.width))

    drows = jax.ShapeDtypeStruct((heads, tiling.key_tiles * tiling.rows_per_tile, count), jnp.float32)
    results = _like(inputs.query), (drows, _like(inputs.terms[1])) if biased else ()
    grid = pl.cdiv(count, _SIDE), heads
    dquery, dterms = launch(body, "attention_to_queries", grid, inputs, results, warps=4, stages=2)
    return dquery, (dterms[0][:, : tiling.height], dterms[1]) if biased else ()


def _backward_to_keys(inputs: _Inputs) -> _Arrays:
    tiling, (heads, count, _) = _Tiling.of(inputs.key, inputs.terms, keys_first=True), inputs.query.shape

    def body(refs: _Inputs, results: tuple[Ref, ...]) -> None:
        tile, head = pl.program_id(0), pl.program_id(1)
        own = refs.of_keys(head, tiling.keys_of(tile))

        def accumulate(number: Array, sums: Any) -> Any:
            queries = span(number, _step(count), count)
            query, dattended, *_ = others = refs.of_queries(head, queries)
            weights, dscores = refs.differentiate(tiling, head, queries, tile, others, own)
            return _add_products(sums[0], dscores, query), _add_products(sums[1], weights, dattended)

        start = tuple(_zeros(ref, _SIDE) for ref in results)
        sums = jax.lax.fori_loop(0, pl.cdiv(count, _step(count)), accumulate, start)
        for ref, pieces in zip(results, sums, strict=True):
            _write(ref, pieces, head, tiling.keys_of(tile))

    results = _like(inputs.key), _like(inputs.value)
    return launch(body, "attention_to_keys", (tiling.key_tiles, heads), inputs, results, warps=4, stages=3)


_attend.defvjp(_forward, _backward)
