"""Swin's attention on a GPU. A program takes one head of one window straight from the maps, so the roll,
the padding, the norms, the scores and their softmax never reach memory."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from medseg_nn.kernels.tiles import Axis, Ref, launch, load, padded, product, span, store
from medseg_nn.windows import Windows

# A larger window's scores and their gradient would not fit in registers.
_MOST_TOKENS, _WIDEST_HEAD = 64, 64
# They share one reading of the position bias, which is as large as an image's query, key and value.
_IMAGES_PER_PROGRAM = 4
_EXCLUDED = -1e30
_Arrays = tuple[Array, ...]


class _Form(NamedTuple):
    windows: Windows
    cosine: bool
    penalty: float


def window_attention(
    maps: tuple[Float[Array, "b h w c"], ...],
    paddings: tuple[Float[Array, "c"], ...],
    bias: Float[Array, "heads t t"],
    temperature: Float[Array, "heads 1 1"] | None,
    *,
    windows: Windows,
    penalty: float,
) -> Float[Array, "b h w c"]:
    """`attend_in_windows`, with reverse-mode gradients."""
    tokens, width = windows.size**2, maps[0].shape[-1] // len(bias)
    if tokens > _MOST_TOKENS or width > _WIDEST_HEAD:
        raise NotImplementedError(
            f"It takes up to {_MOST_TOKENS} tokens of {_WIDEST_HEAD} channels, not {tokens} of {width}."
        )
    rows = tuple(x.reshape(len(x), -1, x.shape[-1]) for x in maps)
    scales = jnp.full(len(bias), width**-0.5) if temperature is None else temperature.ravel()
    parameters = tuple(x.astype(jnp.float32) for x in (jnp.stack(paddings), bias, scales))
    return _attend(_Form(windows, temperature is not None, penalty), rows, parameters).reshape(maps[0].shape)


class _Window:
    """What a program's images share: where its tokens lie, and its head's parameters."""

    def __init__(self, form: _Form, refs: Any) -> None:
        self.form, (self.map_refs, (paddings_ref, bias_ref, scales_ref), *_) = form, refs
        self.head, self.number, self.group = (pl.program_id(axis) for axis in range(3))
        self.dtype, width = self.map_refs[0].dtype, paddings_ref.shape[1] // scales_ref.shape[0]
        self.channels = span(0, padded(width), width).shifted(self.head * width)
        self.slots = span(0, padded(form.windows.size**2), form.windows.size**2)
        self.paddings = [load(paddings_ref, index, self.channels).astype(self.dtype) for index in range(3)]
        self.scale = scales_ref[self.head]

        self.tokens, self.regions = self._locate(form.windows)
        self.bias_ref = bias_ref

    def bias(self) -> Float[Array, "t t"]:
        bias = load(self.bias_ref, self.head, self.slots, self.slots)
        if self.form.windows.shift:
            bias += jnp.where(self.regions[:, None] != self.regions[None], self.form.penalty, 0.0)
        return bias if self.slots.valid is None else jnp.where(self.slots.valid[None], bias, _EXCLUDED)

    def _locate(self, windows: Windows) -> tuple[Axis, Array]:
        """As `Windows.split` and `Windows.regions`."""
        size, (down, across) = windows.size, windows.grid
        row = self.number // across * size + self.slots.places // size + windows.shift
        column = self.number % across * size + self.slots.places % size + windows.shift
        regions = jnp.where(row >= down * size, 2, 0) + jnp.where(column >= across * size, 1, 0)
        row, column = row % (down * size), column % (across * size)
        inside: Bool[Array, "t"] = (row < windows.height) & (column < windows.width)
        inside &= self.slots.places < size**2
        tokens = jnp.where(inside, row * windows.width + column, windows.height * windows.width)
        return Axis(tokens, inside), regions

    def each_image(self, body: Callable[[Array, Any], Any], start: Any) -> Any:
        count = math.gcd(self.map_refs[0].shape[0], _IMAGES_PER_PROGRAM)
        return jax.lax.fori_loop(0, count, lambda i, carry: body(self.group * count + i, carry), start)

    def read(self, image: Array) -> list[Float[Array, "t d"]]:
        """The query, key and value."""
        tiles = [load(ref, image, self.tokens, self.channels) for ref in self.map_refs]
        inside = self.tokens.valid[:, None]  # type: ignore[index]
        return [jnp.where(inside, x, padding[None]) for x, padding in zip(tiles, self.paddings, strict=True)]

    def normalise(self, x: Float[Array, "t d"]) -> tuple[Float[Array, "t d"], Callable[[Array], Array]]:
        """Unit vectors, for cosines, and the map from their gradient to that of `x`."""
        if not self.form.cosine:
            return x, lambda dx: dx
        x = x.astype(jnp.float32)
        inverse = jax.lax.rsqrt(jnp.maximum((x * x).sum(1), 1e-24))[:, None]
        unit = x * inverse

        def pull_back(dunit: Array) -> Array:
            return inverse * (dunit - unit * (dunit * unit).sum(1)[:, None])

        return unit.astype(self.dtype), pull_back

    def weights(self, similarity: Float[Array, "t t"], bias: Float[Array, "t t"]) -> Float[Array, "t t"]:
        scores = similarity * self.scale + bias
        weights = jnp.exp(scores - scores.max(1)[:, None])
        return weights * (1 / weights.sum(1))[:, None]


def _grid(form: _Form, maps: _Arrays, parameters: _Arrays) -> tuple[int, int, int]:
    images = len(maps[0])
    return len(parameters[2]), math.prod(form.windows.grid), images // math.gcd(images, _IMAGES_PER_PROGRAM)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _attend(form: _Form, maps: _Arrays, parameters: _Arrays) -> Array:
    def body(refs: Any, result_ref: Ref) -> None:
        window = _Window(form, refs)
        bias = window.bias()

        def attend(image: Array, _: None) -> None:
            query, key, value = window.read(image)
            similarity = product(window.normalise(query)[0], window.normalise(key)[0].T, window.dtype)
            attended = product(window.weights(similarity, bias), value, window.dtype)
            store(result_ref, attended, image, window.tokens, window.channels)

        window.each_image(attend, None)

    result, grid = jax.ShapeDtypeStruct(maps[0].shape, maps[0].dtype), _grid(form, maps, parameters)
    return launch(body, "window_attention_forward", grid, (maps, parameters), result, warps=4, stages=2)


def _attend_forward(form: _Form, *inputs: Any) -> tuple[Array, Any]:
    maps, parameters = (tuple(each.value for each in group) for group in inputs)
    # The structure of what is kept tells the backward pass whether the parameters train.
    trains = () if any(each.perturbed for each in inputs[1]) else None
    return _attend(form, maps, parameters), (maps, parameters, trains)


@functools.partial(jax.jit, static_argnums=0)
def _attend_backward(form: _Form, kept: Any, dresult: Array) -> tuple[_Arrays, _Arrays | None]:
    maps, parameters, trains = kept[0], kept[1], kept[2] is not None
    _, windows, groups = grid = _grid(form, maps, parameters)

    def body(refs: Any, results: Any) -> None:
        window, (dmap_refs, partial_refs) = _Window(form, refs), results
        dtype = window.dtype

        def differentiate(image: Array, sums: _Arrays) -> _Arrays:
            query, key, value = window.read(image)
            (query, to_query), (key, to_key) = window.normalise(query), window.normalise(key)
            dattended = load(refs[2], image, window.tokens, window.channels)
            similarity = product(query, key.T, dtype)
            weights = window.weights(similarity, window.bias())  # Held across images, the bias would spill.
            dvalue = product(weights.astype(dtype).T, dattended, dtype)
            store(dmap_refs[2], dvalue, image, window.tokens, window.channels)
            dweights = product(dattended, value.T, dtype)
            dscores = weights * (dweights - (weights * dweights).sum(1)[:, None])
            dsimilarity = (dscores * window.scale).astype(dtype)
            dquery = to_query(product(dsimilarity, key, dtype))
            store(dmap_refs[0], dquery, image, window.tokens, window.channels)
            dkey = to_key(product(dsimilarity.T, query, dtype))
            store(dmap_refs[1], dkey, image, window.tokens, window.channels)
            gradients = dquery, dkey, dvalue
            if not trains:
                return sums
            inside = window.tokens.valid[:, None]  # type: ignore[index]
            dpaddings = [jnp.where(inside, 0, gradient).sum(0) for gradient in gradients]
            terms = dscores, (dscores * similarity).sum(1), *dpaddings
            return tuple(total + term for total, term in zip(sums, terms, strict=True))

        slots, channels = window.slots, window.channels
        shapes = [slots.places.shape * 2, slots.places.shape, *[channels.places.shape] * 3] if trains else []
        sums = window.each_image(differentiate, tuple(jnp.zeros(shape, jnp.float32) for shape in shapes))
        if trains:
            dpaddings_ref, dbias_ref, dscales_ref = partial_refs
            part = window.number * groups + window.group
            store(dbias_ref, sums[0], part, window.head, slots, slots)
            dscales_ref[part, window.head] = sums[1].sum()
            for index, dpadding in enumerate(sums[2:]):
                store(dpaddings_ref, dpadding, part, index, channels)

    partials = tuple(
        jax.ShapeDtypeStruct((windows * groups, *x.shape), x.dtype) for x in parameters if trains
    )
    results = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in maps), partials
    operands = maps, parameters, dresult
    dmaps, parts = launch(body, "window_attention_backward", grid, operands, results, warps=4, stages=1)
    return dmaps, tuple(part.sum(0) for part in parts) if trains else None


_attend.defvjp(_attend_forward, _attend_backward, symbolic_zeros=True)
