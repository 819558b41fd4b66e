"""Counting a model's parameters and arithmetic from shapes alone."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from medseg_jax.models.initial import shapes_of_variables
from medseg_jax.models.model import Model
from medseg_nn.masks import Tree, partition


def variable_outline(model: Model) -> Tree:
    """The shapes of all the variables of its module."""
    return shapes_of_variables(model.module, jax.eval_shape(model.inputs, model.example_batch(1)))


def cost_summary(model: Model, params: Tree, multiply_adds: dict[str, int]) -> dict[str, Any]:
    """`multiply_adds` are for one image, by part."""
    trainable, frozen = partition(params, model.trainable_mask(params))
    parts = multiply_adds if len(multiply_adds) > 1 else {}
    return {
        "trainable_parameters": count_parameters(trainable),
        "frozen_parameters": count_parameters(frozen),
        "image_size": model.settings.image_size,
        "multiply_adds": {"total": sum(multiply_adds.values()), **parts},
    }


def count_parameters(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def count_multiply_adds(function: Callable[..., Any], *arguments: Any) -> int:
    """In all products and convolutions, frozen ones included. Of branches, the last counts."""
    return _count(jax.make_jaxpr(function)(*arguments).jaxpr)


def _count(jaxpr: core.Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        shapes = [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            total += math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in contracted)
        elif equation.primitive.name == "conv_general_dilated":
            outputs = shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
            total += math.prod(shapes[2]) * math.prod(shapes[1]) // outputs
        elif equation.primitive.name == "cond":  # In `platform_dependent`, that is the default.
            total += _count(equation.params["branches"][-1].jaxpr)
        else:
            repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
            total += repeats * sum(map(_count, core.jaxprs_in_params(equation.params)))
    return total
