"""Blocks and steps compiled for cards that are not there. That shows neither results nor speed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from l3seg_jax import L3SegConfig
from l3seg_jax.swin import SwinBlock
from medseg_jax.config.yaml_files import built_in_recipes
from medseg_jax.models.registry import load_recipe
from medseg_jax.planning import traffic
from medseg_jax.planning.cards import CARDS
from medseg_jax.planning.plan import plan_step
from medseg_jax.runtime import devices
from medseg_nn import Adapter, merge, partition, trainable_mask
from vilmedsam_jax import SAM_VIT_H
from vilmedsam_jax.sam import SamBlock

pytestmark = pytest.mark.cuda
BOTH_CARDS = pytest.mark.parametrize("card", ["a100", "h100"])
OUR_KERNELS = {
    "swin": {"l3_forward", "l3_backward_to_low_rank", "l3_backward_to_input"}
    | {"window_attention_forward", "window_attention_backward"},
    "sam": {"attention_forward", "attention_to_queries", "attention_to_keys"},
}


def swin(stage, backend="triton", kind="l3", dtype=jnp.bfloat16):
    block = SwinBlock(L3SegConfig().vision, stage, True, Adapter(kind, 8, backend), dtype, backend)
    return block, (32, 56 >> stage, 56 >> stage, 96 << stage)


def sam(windowed, backend="triton"):
    return SamBlock(SAM_VIT_H, windowed, Adapter("lora", 4), jnp.bfloat16, backend), (1, 64, 64, 1280)


def compiled(block, shape, card, count=1, train=True, **options):
    """With a batch of `shape` on each of `count` cards. `options` are XLA's, and win over the command's."""
    mesh = devices.mesh_of(CARDS[card].devices(count))
    whole, rows = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(devices.AXIS))
    x = jax.ShapeDtypeStruct((count * shape[0], *shape[1:]), block.dtype, sharding=rows)
    params = jax.eval_shape(block.init, jax.random.key(0), jax.ShapeDtypeStruct(shape, block.dtype))["params"]
    trainable, frozen = (
        jax.tree.map(lambda leaf, dtype=dtype: jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=whole), part)
        for part, dtype in zip(
            partition(params, trainable_mask(params)), (jnp.float32, block.dtype), strict=True
        )
    )

    def run(trainable, frozen, x, cotangent):
        y, pull_back = jax.vjp(lambda own, x: block.apply({"params": merge(frozen, own)}, x), trainable, x)
        return (y, pull_back(cotangent)) if train else y

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = devices.jit_on(mesh, block.dtype, run).lower(trainable, frozen, x, x)
    return lowered.compile(options).as_text()


def machine_code(folder):
    """For each of our kernels in XLA's dump: its name, its PTX, and the bytes of registers that it spills."""
    (assembler,) = Path(pytest.importorskip("nvidia").__path__[0]).glob("*/bin/ptxas")
    for file in folder.glob("*.ptx"):
        ptx = file.read_text()
        for name, body in re.findall(r"\.entry (\w+?)(?:_+\d+)?\((.*?)(?=\.entry |\Z)", ptx, re.DOTALL):
            if any(name in names for names in OUR_KERNELS.values()):
                target = re.search(r"\.target (\w+)", ptx)[1]
                command = [assembler, "--verbose", "--gpu-name", target, file, "-o", folder / "code"]
                report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
                yield name, body, int(re.search(rf"for {name}\w*\n.*?(\d+) bytes spill stores", report)[1])


@BOTH_CARDS
@pytest.mark.parametrize(
    ("family", "block"),
    [("swin", swin(0)), ("swin", swin(3)), ("sam", sam(True)), ("sam", sam(False))],
    ids=["first swin", "last swin", "sam window", "sam global"],
)
def test_sharded_kernels_use_tensor_cores_and_spill_nothing(family, block, card, tmp_path):
    program = compiled(*block, card, count=8, xla_dump_to=str(tmp_path), xla_dump_emitter_re="ptx")
    assert "all-reduce" in program and "all-gather" not in program and "gemm_fusion" not in program
    names, codes, spills = zip(*machine_code(tmp_path), strict=True)
    assert set(names) == OUR_KERNELS[family]
    assert all(re.search(r"mma\S*\.f32\.bf16\.bf16", code) for code in codes)
    assert not any(spills), dict(zip(names, spills, strict=True))


@BOTH_CARDS
@pytest.mark.parametrize(
    "block",
    [
        swin(3, "portable"),
        swin(3, "portable", "lora", jnp.float32),
        sam(True, "portable"),
        sam(False, "portable"),
    ],
    ids=["swin", "swin with lora in float32", "sam window", "sam global"],
)
def test_the_plain_forms_compile_too(block, card):
    """With XLA's own defaults, as in a user's program."""
    program = compiled(*block, card, xla_gpu_enable_triton_gemm=True)
    assert "gemm_fusion" in program and "xla.gpu.triton" not in program


def test_a_global_block_of_vit_h_moves_under_two_gigabytes():
    kernels = traffic.kernels_of(compiled(*sam(False), "a100", train=False))
    # Its weights and its input alone are 50 MB.
    assert 50e6 < traffic.bytes_moved(kernels) < 2e9


def test_the_command_plans_l3seg_within_its_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    command = [sys.executable, "-m", "medseg_jax", "info", "l3seg", "--target", "a100", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    plan = json.loads(done.stdout)["target"]
    assert 0 < plan["fused_kernels"] < plan["kernels"] <= 1500 and 5e9 < plan["bytes_moved"] <= 22e9
    assert not list(tmp_path.rglob("*-cache"))
    assert 1e9 < plan["memory_bytes"] < plan["memory_limit_bytes"] and plan["fits"]


def test_a_batch_does_not_fit_in_less_than_it_needs(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.00001")
    plan = plan_step(load_recipe("vilmedsam-tiny"), CARDS["h100"], 8)
    assert plan["memory_limit_bytes"] == 850_000 < plan["memory_bytes"] and not plan["fits"]


@pytest.mark.lengthy
@BOTH_CARDS
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("recipe", built_in_recipes())
def test_every_recipe_compiles_and_fits(recipe, card, count):
    assert plan_step(load_recipe(recipe), CARDS[card], count)["fits"]
