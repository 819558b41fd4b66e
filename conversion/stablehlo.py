"""A model as one `jax.export` program for CPUs, GPUs and TPUs."""

from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax._src.config import hlo_source_file_canonicalization_regex as cutting_from_file_names
from jaxtyping import Array, Float

from conversion.trained import Architecture, Inputs
from medseg_nn.masks import Tree

_PLATFORMS = ("cpu", "cuda", "tpu")


def write_stablehlo(folder: Path, architecture: Architecture, variables: Tree, inputs: Inputs) -> None:
    """The weights are the program's first argument: a serialised one holds 2 GB, and SAM ViT-H is larger."""

    def logits(weights: Tree, *batch: Array) -> Float[Array, "b s s"]:
        def one(*example: Array) -> Float[Array, "s s"]:
            return architecture.module.apply(unflatten_dict(weights, sep="/"), *(x[None] for x in example))[0]

        # Under `vmap` the layers never meet the symbolic batch size.
        return jax.vmap(one)(*batch)

    weights, (size,) = flatten_dict(variables, sep="/"), jax.export.symbolic_shape("batch")
    batch = [jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in inputs.values()]
    # An accelerator would otherwise round float32 products to fewer bits. Each operation names the Python
    # files that made it, whose folders are the exporter's own business.
    with jax.default_matmul_precision("highest"), cutting_from_file_names(".*/"):
        program = jax.export.export(jax.jit(logits), platforms=_PLATFORMS)(weights, *batch)
    (folder / "model.stablehlo").write_bytes(program.serialize())
    np.savez(folder / "weights.npz", **weights)
