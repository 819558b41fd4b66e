"""Counting a model's parameters and arithmetic from shapes alone."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from medseg_nn.masks import Tree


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
