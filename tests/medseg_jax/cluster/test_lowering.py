"""Lowering shows that a step can be written for a platform, not that it compiles there or runs fast."""

import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType

from benchmarks.cluster import sharded_step
from medseg_jax import devices
from medseg_jax.models import vilmedsam
from medseg_jax.recipes import load_recipe
from tests.medseg_jax.cluster import jobs
from tests.support import pretend_gpu
from vilmedsam_jax import SAM_VIT_H


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["l3seg", "vilmedsam"])
@pytest.mark.parametrize(
    ("platform", "sharding", "backend"), [("cuda", "data", "portable"), ("tpu", "full", "splash")]
)
def test_the_full_size_step_lowers_for_eight_accelerators(recipe, platform, sharding, backend):
    mesh = AbstractMesh((8,), (devices.AXIS,), (AxisType.Auto,))
    step, batch = sharded_step(
        load_recipe(recipe, {"train.sharding": sharding, "model.remat": True}), mesh, backend
    )
    program = step.trace(batch).lower(lowering_platforms=(platform,)).as_text()
    assert "mhlo.num_partitions = 8" in program and "stablehlo.convolution" in program
    assert ("tpu_custom_call" in program) == (recipe == "vilmedsam" and platform == "tpu")


def lower_with_cudnn():
    pretend_gpu(pytest.MonkeyPatch(), "9.0")
    recipe = load_recipe("vilmedsam", {"model.sam": "facebook/sam-vit-base"})
    step, batch = sharded_step(recipe, devices.data_mesh(), "cudnn")
    program = step.trace(batch).lower(lowering_platforms=("cuda",)).as_text()
    assert "mhlo.num_partitions = 8" in program and "__cudnn$fmhaSoftmaxBackward" in program


@pytest.mark.slow
def test_the_step_lowers_with_cudnn():
    """JAX lowers that kernel only on a mesh of real devices, so here they are simulated."""
    call = "from tests.medseg_jax.cluster.test_lowering import lower_with_cudnn; lower_with_cudnn()"
    jobs.finish(jobs.start(["-c", call], devices=8))


@pytest.mark.parametrize(("gigabytes", "remat"), [(16, True), (60, False)])
def test_vit_h_recomputes_its_blocks_only_where_memory_is_short(gigabytes, remat, monkeypatch):
    monkeypatch.setattr(vilmedsam, "memory_per_device", lambda: gigabytes * 10**9)
    assert vilmedsam.fit_to_memory(load_recipe("vilmedsam"), SAM_VIT_H, jnp.dtype("bfloat16")).remat == remat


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
