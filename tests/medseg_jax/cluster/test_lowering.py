"""Lowering shows that a step can be written for a platform, not that it compiles there or runs fast."""

import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType

from benchmarks.models import imagined_machine
from medseg_jax.models.registry import load_recipe, outline_model
from medseg_jax.planning.plan import outline_step
from medseg_jax.runtime import devices
from medseg_jax.runtime.kernels.choice import backends_on
from tests.medseg_jax.cluster import jobs
from tests.support import pretend_gpu


def lowered_step(recipe, mesh, backend, platform):
    step, batch, _ = outline_step(recipe, mesh, imagined_machine(backend, mesh.size))
    return step.trace(batch).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["l3seg", "vilmedsam"])
@pytest.mark.parametrize(
    ("platform", "sharding", "backend"), [("cuda", "data", "portable"), ("tpu", "full", "splash")]
)
def test_the_full_size_step_lowers_for_eight_accelerators(recipe, platform, sharding, backend):
    mesh = AbstractMesh((8,), (devices.AXIS,), (AxisType.Auto,))
    settings = {"train.sharding": sharding, "model.remat": True}
    program = lowered_step(load_recipe(recipe, settings), mesh, backend, platform)
    assert "mhlo.num_partitions = 8" in program and "stablehlo.convolution" in program
    assert ("tpu_custom_call" in program) == (recipe == "vilmedsam" and platform == "tpu")


@pytest.mark.parametrize("recipe", ["l3seg-tiny", "vilmedsam-tiny"])
def test_a_float32_step_has_only_float32_products(recipe):
    mesh, machine = AbstractMesh((1,), (devices.AXIS,), (AxisType.Auto,)), imagined_machine()
    step, batch, _ = outline_step(load_recipe(recipe), mesh, machine._replace(dtype=jnp.dtype("float32")))
    with jax.default_matmul_precision(None):
        program = step.trace(batch).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    assert products and all("HIGHEST" in product for product in products)


def lower_with_cudnn():
    pretend_gpu(pytest.MonkeyPatch(), "9.0")
    recipe = load_recipe("vilmedsam", {"model.sam": "facebook/sam-vit-base"})
    program = lowered_step(recipe, devices.data_mesh(), "cudnn", "cuda")
    assert "mhlo.num_partitions = 8" in program and "__cudnn$fmhaSoftmaxBackward" in program


@pytest.mark.slow
def test_the_step_lowers_with_cudnn():
    """JAX lowers that kernel only on a mesh of real devices, so here they are simulated."""
    call = "from tests.medseg_jax.cluster.test_lowering import lower_with_cudnn; lower_with_cudnn()"
    jobs.finish(jobs.start(["-c", call], devices=8))


@pytest.mark.parametrize(("gigabytes", "remat"), [(16, True), (60, False)])
def test_vit_h_recomputes_its_blocks_only_where_memory_is_short(gigabytes, remat):
    model, _ = outline_model(load_recipe("vilmedsam"), imagined_machine(gigabytes=gigabytes))
    assert model.module.config.remat == remat


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "backends"),
    [
        ("cpu", None, "bfloat16", []),
        ("tpu", None, "bfloat16", ["splash"]),
        ("gpu", "8.0", "bfloat16", ["triton", "cudnn"]),
        ("gpu", "10.0", "bfloat16", ["triton", "cudnn"]),
        ("gpu", "9.0", "float32", []),
        ("gpu", "7.0", "bfloat16", []),
        ("gpu", "gfx90a", "bfloat16", []),
    ],
)
def test_the_kernels_on_trial_suit_the_device(platform, capability, dtype, backends):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    assert backends_on(device, jnp.dtype(dtype)) == backends
