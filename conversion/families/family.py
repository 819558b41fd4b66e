"""What it takes to load one architecture."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax

from conversion.name_table import NameTable


@dataclasses.dataclass(frozen=True)
class Family:
    """`build` makes the module from a `config.json`, and `example` is an input to initialise it with.

    `assumed` lists the settings of that file for which the module implements only one value.
    """

    build: Callable[[Mapping[str, Any]], nn.Module]
    example: jax.ShapeDtypeStruct
    names: NameTable
    assumed: Mapping[str, Any]
