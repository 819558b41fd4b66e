"""Either segmentation model with all its weights, as the exports need it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import pydantic
from flax.traverse_util import flatten_dict, unflatten_dict

from conversion.errors import ConversionError
from conversion.families.l3seg import l3seg_names
from conversion.families.vilmedsam import TWIN
from conversion.name_table import NameTable
from l3seg_jax import L3Seg, L3SegConfig
from medseg_nn.masks import Tree, merge
from medseg_nn.parameters import variable_shapes
from vilmedsam_jax import ViLMedSAM, ViLMedSAMConfig

Inputs = dict[str, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class _Kind:
    """`prompt` gives the inputs that follow one image; `without_lora` the settings once LoRA is merged."""

    config: type
    module: Callable[[Any], nn.Module]
    names: Callable[[Any], NameTable]
    prompt: Callable[[Any, int], Inputs]
    without_lora: Mapping[str, Any]


def _tokens(config: L3SegConfig, length: int) -> Inputs:
    shape = (1, min(length, config.text.max_length))
    return {"ids": jax.ShapeDtypeStruct(shape, np.int32), "mask": jax.ShapeDtypeStruct(shape, np.bool_)}


def _maps(config: ViLMedSAMConfig, _: int) -> Inputs:
    return {"maps": jax.ShapeDtypeStruct((1, config.grid, config.grid), np.float32)}


FAMILIES = {
    "l3seg": _Kind(L3SegConfig, L3Seg, l3seg_names, _tokens, {"projection": "frozen"}),
    "vilmedsam": _Kind(ViLMedSAMConfig, ViLMedSAM, lambda _: TWIN, _maps, {"rank": 0}),
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    config: Any
    image_size: int

    @classmethod
    def described_by(cls, family: str, description: Mapping[str, Any]) -> "Architecture":
        """`description` has the `architecture` and `preprocessing` that a saved model records."""
        config: Any = pydantic.TypeAdapter(FAMILIES[family].config).validate_python(
            description["architecture"]
        )
        return cls(family, config, description["preprocessing"]["size"])

    @property
    def module(self) -> nn.Module:
        # Recomputation serves only gradients, and hides each block's output.
        return FAMILIES[self.family].module(dataclasses.replace(self.config, remat=False))

    @property
    def names(self) -> NameTable:
        return FAMILIES[self.family].names(self.config)

    @property
    def settings_without_lora(self) -> Mapping[str, Any]:
        return FAMILIES[self.family].without_lora

    def inputs(self, tokens: int) -> Inputs:
        """The module's arguments for one image, in order."""
        images = jax.ShapeDtypeStruct((1, self.image_size, self.image_size, 3), np.float32)
        return {"images": images, **FAMILIES[self.family].prompt(self.config, tokens)}

    @functools.cached_property
    def shapes(self) -> Tree:
        try:
            return variable_shapes(self.module.init, *self.inputs(1).values())
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ConversionError(
                f"The stored architecture is damaged, and builds no model ({error}). Copy its folder again."
            ) from error

    def to_torch(self, variables: Tree) -> dict[str, np.ndarray]:
        return self.names.to_torch(merge(*variables.values()))


def merge_lora(architecture: Architecture, variables: Tree) -> tuple[Architecture, Tree]:
    """The same function, with each pair of LoRA factors multiplied into its kernel."""
    adapter = architecture.config.adapter
    if adapter is None:
        raise ConversionError("This model has no LoRA to merge.")
    if adapter.kind != "lora":
        raise ConversionError(
            "This model has L³ layers, whose scale depends on the input, so none can merge."
        )

    leaves = flatten_dict(variables, sep="/")
    for layer in [path.removesuffix("/lora/a") for path in leaves if path.endswith("/lora/a")]:
        update = leaves.pop(f"{layer}/lora/a") @ leaves.pop(f"{layer}/lora/b")
        if f"{layer}/kernel" not in leaves:  # L³Seg's decoder adapts the identity.
            leaves[f"{layer}/kernel"] = np.eye(*update.shape, dtype=np.float32)
            leaves[f"{layer}/bias"] = np.zeros(update.shape[1], np.float32)
        leaves[f"{layer}/kernel"] = leaves[f"{layer}/kernel"] + update
    config = dataclasses.replace(architecture.config, **architecture.settings_without_lora)
    return dataclasses.replace(architecture, config=config), unflatten_dict(leaves, sep="/")
