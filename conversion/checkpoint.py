"""A pretrained model's files, matched to an architecture but not yet read."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import unflatten_dict

from conversion.configuration import (
    configured_module,
    family_of,
    infer_config,
    parameter_shapes,
    parse_setting,
)
from conversion.converted import require_intact
from conversion.errors import ConversionError
from conversion.families import FAMILIES
from conversion.name_table import FlaxNames, NameTable, summarise
from conversion.peft_adapters import ADAPTER_SETTINGS, Lora, has_lora
from conversion.recognition import Recognised, choose, last_part, plain_name, recognise, unwrapped
from conversion.sources import CONVERTED_WEIGHTS, Repository
from conversion.tensor_files import Tensors, open_tensors
from medseg_nn.masks import Tree

CONVERTED_LAYOUT = "Flax"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`config` has a `config.json`'s settings, `tensors` the file's, and `shapes` the module's parameters.

    `adapter` is the file whose LoRA is merged into the `tensors`.
    """

    repository: Repository
    config: dict[str, Any]
    layout: str
    tensors: Tensors
    module: nn.Module
    shapes: Tree
    adapter: Path | None = None

    @property
    def names(self) -> NameTable:
        if self.layout == CONVERTED_LAYOUT:
            return FlaxNames(())
        return FAMILIES[self.config["model_type"]].layouts[self.layout]

    def stream(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each parameter with its path."""
        weights = self.repository.weights()
        source = str(weights) if self.adapter in (None, weights) else f"{weights} with {self.adapter}"
        return self.names.stream(self.tensors, self.shapes, source)

    def params(self) -> dict[str, Any]:
        return unflatten_dict(dict(self.stream()), sep="/")


def open_checkpoint(
    repository: Repository, settings: Mapping[str, Any] | None = None, prefix: str | None = None
) -> Checkpoint:
    """`settings` has what shapes cannot tell of a file that comes without a configuration.

    `prefix` chooses an encoder inside a larger model.
    """
    weights, settings = repository.weights(), dict(settings or {})
    tensors, adapter = open_tensors(weights), None
    if is_converted := weights.name == CONVERTED_WEIGHTS:
        require_intact(repository.folder)
    config, described_by = repository.config(), repository.config_file()

    if lora_file := (weights if has_lora(tensors) else repository.adapter()):
        chosen = {key: parse_setting(settings.pop(key)) for key in ADAPTER_SETTINGS if key in settings}
        adapter = Lora.of(lora_file, chosen)
        tensors = adapter.merge_within(tensors) if lora_file == weights else tensors
    found, config = _find(unwrapped(tensors, weights), config, prefix, weights)
    if "model_type" in config and described_by:
        if settings:
            raise ConversionError(
                f"{next(iter(settings))} cannot be set: {described_by} describes this model."
            )
        found = _as_stated(found, config, described_by, tensors, weights)
    elif not found:
        raise ConversionError(
            f"{weights} holds none of the models that load ({', '.join(FAMILIES)}). "
            f"It has {summarise('unknown', list(tensors)) if tensors else 'no tensors'}."
        )
    else:
        config, described_by = infer_config(found, config, settings, weights), weights

    family = FAMILIES[found.model_type]
    names, tensors = family.layouts[found.layout], found.tensors
    if adapter and adapter.file != weights:
        tensors = _adapt(names.respelt(tensors, str(weights)), adapter, names, found.prefix)
    module = configured_module(config, described_by)
    shapes = parameter_shapes(config, module, described_by)
    layout = CONVERTED_LAYOUT if is_converted else found.layout
    return Checkpoint(repository, config, layout, family.complete(tensors, names), module, shapes, lora_file)


def describe(repository: Repository) -> tuple[nn.Module, dict[str, Any]]:
    """The module and its settings. Where these are stated, the weights need not be there."""
    config, file = repository.config(), repository.config_file()
    if "model_type" in config and file:
        return configured_module(config, file), config
    checkpoint = open_checkpoint(repository)
    return checkpoint.module, checkpoint.config


def _find(
    tensors: Tensors, config: dict[str, Any], prefix: str | None, weights: Path
) -> tuple[Recognised | None, dict[str, Any]]:
    """The encoder with the settings stated for it, which a larger model's may hold or lack."""
    stated = list(_models_in(config))
    expected = [each["model_type"] for each in stated]
    if not prefix:
        return recognise(tensors, expected, weights), config
    found = choose(tensors, prefix, expected, weights)
    own = [each for each in stated if each["model_type"] == found.model_type]
    if own and all(each == own[0] for each in own):
        return found, own[0]
    return found, {} if "model_type" in config else config


def _models_in(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if "model_type" in config:
        yield dict(config)
    for value in config.values():
        if isinstance(value, dict):
            yield from _models_in(value)


def _as_stated(
    found: Recognised | None, config: Mapping[str, Any], file: Path, tensors: Tensors, weights: Path
) -> Recognised:
    family, model_type = family_of(config, file), config["model_type"]
    if found is None:
        # Filling the module then says which tensors are missing and which are strange.
        return Recognised(model_type, next(iter(family.layouts)), tensors, "", 0, [])
    if found.model_type != model_type:
        raise ConversionError(
            f"{weights} holds a {found.model_type} model, but {file} describes a {model_type} model. "
            "Give each a folder of its own."
        )
    return found


def _adapt(tensors: Tensors, adapter: Lora, names: NameTable, prefix: str) -> Tensors:
    """An adapter of a larger model has the end of the encoder's `prefix`, and may adapt other parts too."""
    stored = open_tensors(adapter.file)
    if not has_lora(stored):
        raise ConversionError(f"{adapter.file} holds no LoRA factors. Save the adapter again.")
    ends = (prefix.split(".", skipped)[-1] for skipped in range(prefix.count(".")))
    start = next((end for end in ends if any(plain_name(name).startswith(end) for name in stored)), "")
    own = {name: tensor for name, tensor in stored.items() if plain_name(name).startswith(start)}
    last = last_part(start)
    kept = f"{last}." if names.rules[0].torch.startswith(f"{last}.") else ""  # As SAM's `image_encoder` is.
    return adapter.merge_into(
        tensors, own, lambda n: names.spelling(kept + plain_name(n).removeprefix(start))
    )
