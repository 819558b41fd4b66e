"""The device mesh, and the precision that suits it. One device is a mesh of one."""

import os
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from medseg_jax.errors import UserError

T = TypeVar("T")
_NVIDIA_DRIVER = "/dev/nvidiactl"


def describe_devices() -> str:
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


def data_mesh() -> Mesh:
    """All devices, along one axis over which batches are split."""
    cpu_by_choice = jax.config.values["jax_platforms"] or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() == "cpu" and os.path.exists(_NVIDIA_DRIVER) and not cpu_by_choice:
        raise UserError(
            "This machine has an NVIDIA GPU that JAX cannot use. Run `pip install '.[cuda]'` in the "
            "medseg-jax checkout, or set JAX_PLATFORMS=cpu to run on the CPU."
        )
    return jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))


def replicate(tree: T, mesh: Mesh) -> T:
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def split_batch(batch: T, mesh: Mesh) -> T:
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))


def compute_dtype(precision: str) -> jnp.dtype:
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return jnp.dtype(precision)
