"""The Lean Linear Layer on a GPU: one kernel forward and two backward, none of which writes γ or β.

The four factors travel as one array, `[[Agᵀ, Bg], [Abᵀ, Bb]]`, so one product gives both low-rank terms.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from medseg_nn.kernels.tiles import Axis, Ref, launch, load, padded, product, span, store

_ROWS = 128
# A grid smaller than this leaves some of a card's 108 or 132 multiprocessors short of work.
_ENOUGH_PROGRAMS = 256
# Beyond it, the low-rank terms no longer fit in registers beside the base product.
_HIGHEST_RANK = 16
_Arrays = tuple[Array, ...]


def l3(
    x: Float[Array, "n i"],
    kernel: Float[Array, "i o"],
    bias: Float[Array, "o"],
    a_gamma: Float[Array, "i r"],
    b_gamma: Float[Array, "r o"],
    a_beta: Float[Array, "i r"],
    b_beta: Float[Array, "r o"],
) -> Float[Array, "n o"]:
    """`(1 + x Ag Bg) ⊙ (x W0 + b0) + x Ab Bb`, with reverse-mode gradients."""
    rank = len(b_gamma)
    if rank > _HIGHEST_RANK:
        raise NotImplementedError(f"It takes ranks up to {_HIGHEST_RANK}, not {rank}.")
    factors = jnp.block([[a_gamma.T, b_gamma], [a_beta.T, b_beta]])
    return _l3(rank, x, kernel.astype(x.dtype), bias, factors)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _l3(rank: int, x: Array, kernel: Array, bias: Array, factors: Array) -> Array:
    return _forward(rank, x, kernel, bias, factors.astype(x.dtype), keep=False)[0]


def _l3_forward(rank: int, x: Array, kernel: Array, bias: Array, factors: Array) -> tuple[Array, _Arrays]:
    rounded = factors.astype(x.dtype)
    y, base, low = _forward(rank, x, kernel, bias, rounded, keep=True)
    return y, (x, kernel, bias, factors[:0], rounded, base, low)


@functools.partial(jax.jit, static_argnums=0)
def _l3_backward(rank: int, kept: _Arrays, dy: Array) -> _Arrays:
    x, kernel, bias, like_factors, factors, base, low = kept
    dlow, dup = _backward_to_low_rank(rank, dy, base, low, factors)
    dx, ddown = _backward_to_input(rank, dy, dlow, x, low, kernel, factors)
    dfactors = jnp.concatenate([part.sum(0, like_factors.dtype) for part in (ddown, dup)], axis=1)
    # XLA drops the rest where the base is frozen.
    dbase = dy + dy * (low[:, :rank] @ factors[:rank, len(kernel) :])
    return dx, x.T @ dbase, dbase.sum(0, bias.dtype), dfactors


_l3.defvjp(_l3_forward, _l3_backward)


def _side(length: int, widest: int) -> int:
    """The widest tile that overhangs the end by no more than a third of the length."""
    side = min(widest, padded(length))
    return side if side <= 32 or -length % side <= length // 3 - (length > side) else _side(length, side // 2)


def _ranks(rank: int) -> Axis:
    return span(0, padded(2 * rank), 2 * rank)


def _halves(low: Float[Array, "m 2r"], rank: int) -> tuple[Float[Array, "m 2r"], Float[Array, "m 2r"]]:
    """γ's columns and β's, each with zeros in place of the other's."""
    of_gamma = _ranks(rank).places[None] < rank
    return jnp.where(of_gamma, low, 0), jnp.where(of_gamma, 0, low)


@functools.partial(jax.jit, static_argnames=("rank", "keep"))
def _forward(rank: int, x: Array, kernel: Array, bias: Array, factors: Array, keep: bool) -> _Arrays:
    """The result and, to `keep` for the gradient, the base product and `x [Ag Ab]`."""
    (count, inputs), outputs, dtype = x.shape, len(bias), x.dtype
    width, depth = _side(outputs, 128), 32 if inputs % 64 else 64

    def body(refs: tuple[Ref, ...], results: tuple[Ref, ...]) -> None:
        x_ref, kernel_ref, bias_ref, factors_ref = refs
        columns, rows = span(pl.program_id(0), width, outputs), span(pl.program_id(1), _ROWS, count)
        ranks = _ranks(rank)

        def accumulate(step: Array, sums: _Arrays) -> _Arrays:
            inner = span(step, depth, inputs)
            x = load(x_ref, rows, inner)
            matrices = load(kernel_ref, inner, columns), load(factors_ref, ranks, inner).T
            return tuple(total + product(x, m, dtype) for total, m in zip(sums, matrices, strict=True))

        zeros = tuple(jnp.zeros((_ROWS, side), jnp.float32) for side in (width, len(ranks.places)))
        base, low = jax.lax.fori_loop(0, pl.cdiv(inputs, depth), accumulate, zeros)
        base += load(bias_ref, columns).astype(jnp.float32)[None]
        if keep:
            store(results[1], base, rows, columns)
            pl.when(pl.program_id(0) == 0)(lambda: store(results[2], low, rows, ranks))
        (low_gamma, low_beta), up = _halves(low, rank), load(factors_ref, ranks, columns.shifted(inputs))
        scaled = base + base * product(low_gamma, up, dtype)
        store(results[0], scaled + product(low_beta, up, dtype), rows, columns)

    shapes = [(count, outputs), (count, outputs), (count, 2 * rank)][: 3 if keep else 1]
    results = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    grid = pl.cdiv(outputs, width), pl.cdiv(count, _ROWS)
    return launch(body, "l3_forward", grid, (x, kernel, bias, factors), results, warps=8, stages=3)


def _backward_to_low_rank(rank: int, dy: Array, base: Array, low: Array, factors: Array) -> _Arrays:
    """Partial sums of the gradients: of `low` by stretch of columns, and of `[Bg; Bb]` by tile of rows."""
    (count, outputs), dtype = dy.shape, dy.dtype
    inputs, width = factors.shape[1] - outputs, 32 if outputs % 64 else 64
    tiles, row_tiles = pl.cdiv(outputs, width), pl.cdiv(count, _ROWS)
    divisors = [number for number in range(1, min(tiles, 12) + 1) if tiles % number == 0]
    stretches = next((number for number in divisors if number * row_tiles >= _ENOUGH_PROGRAMS), divisors[-1])

    def body(refs: tuple[Ref, ...], results: tuple[Ref, ...]) -> None:
        (dy_ref, base_ref, low_ref, factors_ref), (dlow_ref, dup_ref) = refs, results
        stretch, row_tile = pl.program_id(0), pl.program_id(1)
        rows, ranks = span(row_tile, _ROWS, count), _ranks(rank)
        low_gamma, low_beta = _halves(load(low_ref, rows, ranks), rank)

        def accumulate(step: Array, dlow: Array) -> Array:
            columns = span(stretch * (tiles // stretches) + step, width, outputs)
            dy = load(dy_ref, rows, columns)
            dgamma = dy * load(base_ref, rows, columns)
            # Warps share a product by its rows, so the longer side goes there.
            dup = product(dgamma.T, low_gamma, dtype) + product(dy.T, low_beta, dtype)
            store(dup_ref, dup.T, row_tile, ranks, columns)
            b_gamma, b_beta = _halves(load(factors_ref, ranks, columns.shifted(inputs)).T, rank)
            return dlow + product(dgamma, b_gamma, dtype) + product(dy, b_beta, dtype)

        dlow = jax.lax.fori_loop(0, tiles // stretches, accumulate, jnp.zeros(low_gamma.shape, jnp.float32))
        store(dlow_ref, dlow, stretch, rows, ranks)

    shapes = (stretches, count, 2 * rank), (row_tiles, 2 * rank, outputs)
    results = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    grid = stretches, row_tiles
    return launch(body, "l3_backward_to_low_rank", grid, (dy, base, low, factors), results, warps=4, stages=3)


def _backward_to_input(
    rank: int, dy: Array, dlow: Array, x: Array, low: Array, kernel: Array, factors: Array
) -> _Arrays:
    """The gradient of `x`, with γ recomputed, and partial sums of that of `[Ag Ab]ᵀ` by tile of rows."""
    (count, inputs), outputs, dtype = x.shape, dy.shape[1], x.dtype
    width, depth, stretches = _side(inputs, 128), 32 if outputs % 64 else 64, len(dlow)

    def body(refs: tuple[Ref, ...], results: tuple[Ref, ...]) -> None:
        (dy_ref, dlow_ref, x_ref, low_ref, kernel_ref, factors_ref), (dx_ref, ddown_ref) = refs, results
        columns, rows = span(pl.program_id(0), width, inputs), span(pl.program_id(1), _ROWS, count)
        ranks = _ranks(rank)
        low_gamma, _ = _halves(load(low_ref, rows, ranks), rank)

        def accumulate(step: Array, dx: Array) -> Array:
            inner = span(step, depth, outputs)
            gamma = product(low_gamma, load(factors_ref, ranks, inner.shifted(inputs)), dtype)
            dy = load(dy_ref, rows, inner).astype(jnp.float32)
            return dx + product(dy + dy * gamma, load(kernel_ref, columns, inner).T, dtype)

        dx = jax.lax.fori_loop(0, pl.cdiv(outputs, depth), accumulate, jnp.zeros((_ROWS, width), jnp.float32))
        dlow = jax.lax.fori_loop(
            0,
            stretches,
            lambda stretch, total: total + load(dlow_ref, stretch, rows, ranks),
            jnp.zeros(low_gamma.shape, jnp.float32),
        )
        store(dx_ref, dx + product(dlow, load(factors_ref, ranks, columns), dtype), rows, columns)
        ddown = product(load(x_ref, rows, columns).T, dlow, dtype)
        store(ddown_ref, ddown.T, pl.program_id(1), ranks, columns)

    grid = pl.cdiv(inputs, width), pl.cdiv(count, _ROWS)
    results = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in (x.shape, (grid[1], 2 * rank, inputs)))
    operands = dy, dlow, x, low, kernel, factors
    return launch(body, "l3_backward_to_input", grid, operands, results, warps=8, stages=3)
