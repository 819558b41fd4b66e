"""Lowering shows that a step can be written for a platform, not that it compiles there or runs fast."""

import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType

from benchmarks.cluster import sharded_step
from medseg_jax import devices
from medseg_jax.recipes import load_recipe
from tests.support import pretend_gpu

KERNELS = {"cuda": ("cudnn", "__cudnn$fmhaSoftmaxBackward"), "tpu": ("splash", "tpu_custom_call")}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["l3seg", "vilmedsam"])
@pytest.mark.parametrize(("platform", "sharding"), [("cuda", "data"), ("tpu", "full")])
def test_the_full_size_step_lowers_for_eight_accelerators(recipe, platform, sharding, monkeypatch):
    pretend_gpu(monkeypatch, "9.0")
    (backend, kernel), mesh = KERNELS[platform], AbstractMesh((8,), (devices.AXIS,), (AxisType.Auto,))
    step, batch = sharded_step(load_recipe(recipe, {"train.sharding": sharding}), mesh, backend)
    program = step.trace(batch).lower(lowering_platforms=(platform,)).as_text()
    assert "mhlo.num_partitions = 8" in program and "stablehlo.convolution" in program
    assert (kernel in program) == (recipe == "vilmedsam")


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "backend"),
    [
        ("cpu", None, "bfloat16", "portable"),
        ("tpu", None, "bfloat16", "splash"),
        ("gpu", "8.0", "bfloat16", "cudnn"),
        ("gpu", "10.0", "bfloat16", "cudnn"),
        ("gpu", "9.0", "float32", "portable"),
        ("gpu", "7.0", "bfloat16", "portable"),
        ("gpu", "gfx90a", "bfloat16", "portable"),
    ],
)
def test_the_attention_kernel_suits_the_device(platform, capability, dtype, backend, monkeypatch):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert devices.attention_backend(jnp.dtype(dtype)) == backend
