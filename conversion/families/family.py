"""What it takes to load one architecture."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax

from conversion.families.shapes import Shapes
from conversion.name_table import NameTable
from conversion.tensor_files import Tensors
from medseg_nn.parameters import variable_shapes


@dataclasses.dataclass(frozen=True)
class Family:
    """`build` makes the module from a `config.json`, and its `config` is then a `config_class`. `example` is
    an input to initialise it with, or a function from the module to all its inputs.

    `layouts` has a table for each library that writes it; the first is the one that verifies it.
    `infer` gives the settings of a `config.json` from a file's shapes.
    `assumed` lists the settings of that file for which the module implements only one value;
    dots lead to nested ones. `complete` makes a variant's tensors those of the plain model.
    """

    config_class: type
    build: Callable[[Mapping[str, Any]], nn.Module]
    example: jax.ShapeDtypeStruct | Callable[[Any], tuple[jax.ShapeDtypeStruct, ...]]
    layouts: Mapping[str, NameTable]
    infer: Callable[[Shapes], dict[str, Any]]
    assumed: Mapping[str, Any]
    complete: Callable[[Tensors, NameTable], Tensors] = lambda tensors, _: tensors

    @property
    def names(self) -> NameTable:
        return next(iter(self.layouts.values()))

    def parameter_shapes(self, module: nn.Module) -> Mapping[str, Any]:
        inputs = self.example(module) if callable(self.example) else (self.example,)
        return variable_shapes(module.init, *inputs)["params"]
