"""Every way of attending against JAX's own, and the choice among them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from medseg_nn import attention
from medseg_nn.attention import GridBias
from medseg_nn.kernels import KernelRefused, library_attention
from tests.support import pretend_gpu, relative_error, value_and_gradients


def operands(side, width, heads=2):
    rng = np.random.default_rng(0)
    shapes = [(1, heads, side[0] * side[1], channels) for channels in (width, width, width, *side)]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def reference(query, key, value, rows, columns):
    bias = (rows[..., :, None] + columns[..., None, :]).reshape(*query.shape[:-1], -1)
    return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in (query, key, value)), bias).swapaxes(1, 2)


def ours(backend, query, key, value, rows, columns):
    return attention(query, key, value, bias=GridBias(rows, columns), backend=backend)


@pytest.mark.parametrize(
    ("backend", "side"),
    [("portable", (14, 14)), ("portable", (17, 23)), ("cudnn", (13, 14)), ("splash", (32, 32))],
)
def test_each_formulation_gives_the_plain_values_and_gradients(backend, side, monkeypatch):
    inputs, calls, plain = operands(side, 12), [], jax.nn.dot_product_attention
    expected = value_and_gradients(reference, inputs)

    def in_place_of_cudnn(query, key, value, *, scale, implementation):
        calls.append(implementation)
        assert query.shape[-1] == key.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0
        return plain(query, key, value, scale=scale)

    splash = library_attention.splash

    def interpreted(*arguments):
        calls.append("splash")
        return splash(*arguments, interpret=True)

    monkeypatch.setattr(jax.nn, "dot_product_attention", in_place_of_cudnn)
    monkeypatch.setattr(library_attention, "splash", interpreted)
    actual = value_and_gradients(functools.partial(ours, backend), inputs)
    assert calls == [backend] * (backend != "portable")
    assert max(map(relative_error, actual, expected)) < 1e-5


def test_long_sequences_have_forward_derivatives_too():
    inputs = operands((17, 23), 12)
    changes = [np.cos(x) for x in inputs]
    functions = functools.partial(ours, "portable"), reference
    actual, expected = (jax.jvp(jax.jit(f), inputs, changes)[1] for f in functions)
    assert relative_error(actual, expected) < 1e-5


def gradient_program(backend, side, width):
    inputs = [jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in operands((side, side), width)]
    loss = jax.grad(lambda *x: ours(backend, *x).astype(jnp.float32).sum(), argnums=range(5))
    return str(jax.make_jaxpr(loss)(*inputs))


@pytest.mark.filterwarnings("ignore::medseg_nn.kernels.KernelRefused")
@pytest.mark.parametrize(
    ("capability", "side", "fused"),
    [("8.0", 14, True), ("8.0", 64, False), ("9.0", 64, True), ("10.0", 14, True), ("10.0", 64, False)],
)
def test_vit_h_uses_cudnn_as_far_as_the_card_allows(capability, side, fused, monkeypatch):
    pretend_gpu(monkeypatch, capability)
    assert ("dot_product_attention_bwd" in gradient_program("cudnn", side, 80)) == fused


def test_a_refused_shape_takes_the_portable_path_and_says_so():
    inputs = operands((33, 35), 4, heads=1)
    with pytest.warns(KernelRefused, match="1155.*without splash"):
        result = jax.jit(functools.partial(ours, "splash"))(*inputs)
    assert relative_error(result, reference(*inputs)) < 1e-5


@pytest.mark.parametrize("backend", ["portable", "cudnn", "splash"])
def test_no_matrix_of_all_queries_by_all_keys_is_made(backend, monkeypatch):
    pretend_gpu(monkeypatch, "9.0")
    shapes = re.findall(r"\w\[([\d,]+)\]", gradient_program(backend, 64, 80))
    assert 4096 * 80 < max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) < 4096 * 4096
