"""Which arrays are split over the devices, decided by their paths. The models know nothing of it."""

import fnmatch
import functools
import math
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from medseg_jax.config.settings import Sharding
from medseg_jax.runtime.devices import AXIS

T = TypeVar("T")
# An optimiser moment's path ends in its parameter's, so the two are split alike.
_SPLIT_PATHS = ("*/kernel", "*/positions")
_FEWEST_VALUES_TO_SPLIT = 4096


def may_split(path: str, shape: tuple[int, ...]) -> bool:
    """Whether `full` sharding splits this array on some mesh. The checkpoints' packing depends on it."""
    matches = any(fnmatch.fnmatchcase(path, pattern) for pattern in _SPLIT_PATHS)
    return matches and math.prod(shape) >= _FEWEST_VALUES_TO_SPLIT


def shardings_for(tree: Any, mesh: Mesh | AbstractMesh, sharding: Sharding) -> Any:
    """Matching arrays are split along their longest axis that the devices divide. The rest are copied."""

    def choose(path: jax.tree_util.KeyPath, leaf: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        axes = [axis for axis, length in enumerate(leaf.shape) if length % mesh.size == 0]
        if sharding == "data" or not axes or not may_split(name, leaf.shape):
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*[None] * max(axes, key=leaf.shape.__getitem__), AXIS))

    return jax.tree.map_with_path(choose, tree)


def place(tree: T, shardings: Any) -> T:
    """Arrays that every process holds whole, onto their devices. Each device receives only its part."""

    def put(leaf: Any, sharding: NamedSharding) -> jax.Array:
        if sharding.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        # Here `device_put` would first send every array around, to check that all processes agree on it.
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(put, tree, shardings)


def on_own_devices(tree: T, mesh: Mesh, local_mesh: Mesh) -> T:
    """Arrays of the whole job, as arrays that this process can use by itself. A collective."""
    if not mesh.is_multi_process:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    split = [leaf for leaf in leaves if not leaf.is_fully_replicated]
    gathered = iter(_gatherer(mesh)(split) if split else ())

    def localise(leaf: jax.Array) -> jax.Array:
        copies = [s.data for s in (leaf if leaf.is_fully_replicated else next(gathered)).addressable_shards]
        return jax.make_array_from_single_device_arrays(
            leaf.shape, NamedSharding(local_mesh, PartitionSpec()), copies
        )

    return jax.tree.unflatten(structure, map(localise, leaves))


@functools.cache
def _gatherer(mesh: Mesh) -> jax.stages.Wrapped:
    return jax.jit(lambda arrays: arrays, out_shardings=NamedSharding(mesh, PartitionSpec()))
