"""The device mesh, and the precision that suits it. One device is a mesh of one."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from medseg_jax.errors import UserError

T = TypeVar("T")
AXIS = "data"
# cuBLAS does every product. XLA's own kernels take in a neighbouring transposition, and for some sizes that
# are no power of two they then fail to compile.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
_NVIDIA_DRIVER = "/dev/nvidiactl"


def describe_devices() -> str:
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


def data_mesh() -> Mesh:
    """All the job's devices, along one axis over which batches are split."""
    return mesh_of(sorted(jax.devices(), key=lambda device: device.process_index))


def local_mesh() -> Mesh:
    """This process's devices."""
    return mesh_of(jax.local_devices())


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    cpu_by_choice = jax.config.values["jax_platforms"] or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if devices[0].platform == "cpu" and os.path.exists(_NVIDIA_DRIVER) and not cpu_by_choice:
        raise UserError(
            "This machine has an NVIDIA GPU that JAX cannot use. Run `pip install '.[cuda]'` in the "
            "medseg-jax checkout, or set JAX_PLATFORMS=cpu to run on the CPU."
        )
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


def in_precision(dtype: DTypeLike, function: Callable[..., T]) -> Callable[..., T]:
    """For a float32 model, `function` with float32 products. By default a GPU rounds their operands to TF32,
    and a TPU to bfloat16."""

    @functools.wraps(function)
    def exact(*arguments: Any, **options: Any) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **options)

    return exact if jnp.dtype(dtype) == jnp.float32 else function


def jit_on(
    mesh: Mesh | AbstractMesh, dtype: DTypeLike, function: Callable[..., Any], **options: Any
) -> jax.stages.Wrapped:
    """`jax.jit` for a model of that type, with the mesh made known to layers that run device by device."""

    @functools.wraps(function)
    def on_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*arguments)

    is_gpu = isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "gpu"
    return jax.jit(in_precision(dtype, on_mesh), compiler_options=_GPU_OPTIONS if is_gpu else None, **options)


def replicate(tree: T, mesh: Mesh) -> T:
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def split_batch(batch: T, mesh: Mesh) -> T:
    """This process's rows of a batch, as its part of the whole."""
    sharding = NamedSharding(mesh, PartitionSpec(AXIS))
    if mesh.is_multi_process:
        return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, sharding), batch)
    return jax.device_put(batch, sharding)


def wait_on_cpu(results: Any) -> None:
    """Call before queuing more work. On a CPU, each queued call holds its own gigabytes of temporaries."""
    if jax.default_backend() == "cpu":
        jax.block_until_ready(results)


def memory_per_device() -> int:
    """In bytes."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // jax.local_device_count()
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", physical)


def compute_dtype(precision: str) -> jnp.dtype:
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(precision)
