"""Each GPU kernel against its plain definition. On a CPU, Pallas's interpreter runs it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from l3seg_jax import L3SegConfig
from l3seg_jax.swin import SwinBlock
from medseg_jax.runtime import devices
from medseg_nn import Adapter, L3Dense, attention
from medseg_nn.attention import GridBias
from medseg_nn.kernels import KernelRefused
from medseg_nn.window_attention import attend_in_windows
from medseg_nn.windows import Windows
from tests.medseg_jax.cluster import jobs
from tests.support import randomised, relative_error, value_and_gradients

pytest.importorskip("jax.experimental.pallas.triton", reason="this JAX has no Triton back end")
BACKENDS = "triton", "portable"
TOLERANCES = {"float32": 1e-5, "bfloat16": 1.5e-2}


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def l3(inputs, outputs, rows=150, **options):
    def apply(backend, dtype, variables, x):
        return L3Dense(outputs, dtype=dtype, backend=backend, **options).apply(variables, x)

    (x,) = normal((rows, inputs))
    return apply, [randomised(jax.eval_shape(L3Dense(outputs, **options).init, jax.random.key(0), x)), x]


def windows(geometry, width, cosine, images=2, heads=2):
    def apply(backend, dtype, maps, paddings, bias, temperature):
        maps, paddings = jax.tree.map(lambda x: x.astype(dtype), (tuple(maps), tuple(paddings)))
        # A mild penalty, so that a wrong region would show in the result.
        return attend_in_windows(
            maps, paddings, bias, temperature, windows=geometry, penalty=-2.0, backend=backend
        )

    tokens, shape = geometry.size**2, (images, geometry.height, geometry.width, heads * width)
    *maps, bias = normal(*[shape] * 3, *[shape[-1:]] * 3, (heads, tokens, tokens))
    temperature = np.linspace(3, 6, heads, dtype=np.float32)[:, None, None] if cosine else None
    return apply, [maps[:3], maps[3:], bias, temperature]


def flash(queries, keys, width, grid=()):
    def apply(backend, dtype, query, key, value, *terms):
        heads = (x.astype(dtype) for x in (query, key, value))
        return attention(*heads, bias=GridBias(*terms) if terms else None, backend=backend)

    sides = (queries, width), (keys, width), (keys, width), *((queries, side) for side in grid)
    return apply, normal(*[(1, 2, *side) for side in sides])


CASES = {
    "l3 with overhanging tiles": lambda: l3(96, 160),
    "l3 in several stretches": lambda: l3(192, 384, rank=16),
    "l3 of odd sizes and no bias": lambda: l3(7, 21, rows=3, rank=3, use_bias=False),
    "l3 on the identity": lambda: l3(80, 48, identity=True),
    "shifted and padded cosine windows": lambda: windows(Windows(14, 11, 8, 4), 32, True, images=8),
    "shifted windows of 49": lambda: windows(Windows(9, 14, 7, 3), 24, False, images=3),
    "one small window": lambda: windows(Windows(3, 3, 3), 8, True, heads=3),
    "sam's window": lambda: flash(196, 196, 80, (14, 14)),
    "a grid as wide as a tile": lambda: flash(320, 192, 64, (3, 64)),
    "a ragged grid": lambda: flash(70, 207, 12, (9, 23)),
    "no bias": lambda: flash(100, 300, 16),
}
ONE_OF_EACH = ["l3 with overhanging tiles", "shifted windows of 49", "sam's window"]


def fused_and_plain(case, dtype="float32"):
    apply, inputs = CASES[case]()
    fused = functools.partial(apply, "triton", jnp.dtype(dtype))
    assert "pallas_call" in str(jax.make_jaxpr(fused)(*inputs))
    return fused, functools.partial(apply, "portable", jnp.float32), inputs


def assert_close(actual, expected, dtype="float32"):
    for ours, plain in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        # Some gradients are zero by symmetry.
        scale = max(np.linalg.norm(plain), 1)
        assert ours.shape == plain.shape
        assert np.linalg.norm(np.float32(ours) - plain) < TOLERANCES[dtype] * scale


@pytest.mark.parametrize(
    ("case", "dtype"), [(case, "float32") for case in CASES] + [(case, "bfloat16") for case in ONE_OF_EACH]
)
def test_values_and_all_gradients_are_the_plain_ones(case, dtype):
    fused, plain, inputs = fused_and_plain(case, dtype)
    assert_close(value_and_gradients(fused, inputs), value_and_gradients(plain, inputs), dtype)


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_gradients_of_one_input_can_be_mapped_over_all(case):
    *functions, inputs = fused_and_plain(case)
    stacked = jax.tree.map(lambda x: np.stack([x, x[::-1] / 2]), inputs)
    gradients = (jax.value_and_grad(lambda *x, f=f: jnp.sin(f(*x)).mean()) for f in functions)
    actual, expected = (jax.tree.leaves(jax.jit(jax.vmap(each))(*stacked)[1]) for each in gradients)
    assert max(map(relative_error, actual, expected)) < 1e-5


def differentiate_a_block_on_two_devices():
    config = dataclasses.replace(L3SegConfig().vision, heads=(2, 2, 2, 2))
    (x,), mesh = normal((2, 9, 9, 32)), devices.local_mesh()
    blocks = [SwinBlock(config, 0, True, Adapter("l3", 2, each), jnp.float32, each) for each in BACKENDS]
    variables = randomised(jax.eval_shape(blocks[1].init, jax.random.key(0), x))
    losses = (lambda *inputs, b=b: jnp.sin(jax.checkpoint(b.apply)(*inputs)).sum() for b in blocks)
    gradients = [devices.jit_on(mesh, jnp.float32, jax.grad(loss)) for loss in losses]
    assert mesh.size == 2 and "shard_map" in str(gradients[0].trace(variables, x).jaxpr)
    assert_close(*(each(variables, devices.split_batch(x, mesh)) for each in gradients))


@pytest.mark.slow
def test_gradients_are_the_plain_ones_when_sharded_and_rematerialised():
    name = differentiate_a_block_on_two_devices.__name__
    jobs.finish(jobs.start(["-c", f"from tests.medseg_nn.kernels.test_triton import *; {name}()"], devices=2))


def test_a_rank_beyond_the_kernel_runs_plainly_and_says_so():
    apply, inputs = l3(8, 8, rank=40)
    with pytest.warns(KernelRefused, match="not 40"):
        np.testing.assert_array_equal(*(apply(each, jnp.float32, *inputs) for each in BACKENDS))
