"""Running a function on each device's share of a batch."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def per_device(function: Callable[..., jax.Array], batched: tuple[Any, ...], *whole: Any) -> jax.Array:
    """`function(*batched, *whole)`, for one that treats each row of the `batched` arrays by itself.

    XLA cannot split a custom kernel, or a loop over the rows, and would give every device the whole batch.
    Without a current mesh of one automatic axis, this is a plain call.
    """
    mesh, rows = jax.sharding.get_abstract_mesh(), len(jax.tree.leaves(batched)[0])
    if len(mesh.axis_names) != 1 or not mesh.are_all_axes_auto or mesh.size == 1 or rows % mesh.size:
        return function(*batched, *whole)
    split = PartitionSpec(*mesh.axis_names)
    specs = (split,) * len(batched) + (PartitionSpec(),) * len(whole)
    return jax.shard_map(function, in_specs=specs, out_specs=split, check_vma=False)(*batched, *whole)
