"""Keeping frozen weights in the type that they are used in."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_jax.models.model import Model
from medseg_nn.masks import Tree

# Swin V2 computes its position bias in float32, whatever the model's precision.
_ALWAYS_FLOAT32 = {"position_hidden", "position_output"}


def cast_frozen_kernels(variables: Tree, model: Model) -> Tree:
    """In bfloat16 this halves the frozen weights, and changes no result: their layers round them anyway."""
    trains = flatten_dict(model.trainable_mask(variables["params"]))

    def cast(path: tuple[str, ...], leaf: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
        rounded = path[-1] == "kernel" and not trains[path] and _ALWAYS_FLOAT32.isdisjoint(path)
        return leaf.astype(model.dtype) if rounded and leaf.dtype != model.dtype else leaf

    params = {path: cast(path, leaf) for path, leaf in flatten_dict(variables["params"]).items()}
    return {**variables, "params": unflatten_dict(params)}
