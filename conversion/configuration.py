"""From settings, stated or read from shapes, to a module."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from conversion.errors import ConversionError, UnknownModelError
from conversion.families import FAMILIES, Family
from conversion.families.shapes import Shapes, Unknown
from conversion.families.swin_settings import timm_settings
from conversion.recognition import Recognised
from medseg_nn.masks import Tree

# Far beyond any published model. Tracing a module costs time for each layer, and memory for each window.
_LIMITS = {"depth": 512, "depths": 512, "window": 64}


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        raise ConversionError(f"{file} {error}") from None
    except KeyError as error:
        raise ConversionError(f"{file} lacks the setting {error}.") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ConversionError(f"The settings for {file} describe no possible model ({reason}).") from error


def family_of(config: Mapping[str, Any], file: Path) -> Family:
    if (family := FAMILIES.get(model_type := str(config["model_type"]))) is None:
        raise UnknownModelError(
            f"{file} has the model_type {config['model_type']!r}. These load: {', '.join(FAMILIES)}.",
            model_type,
        )
    return family


def refuse_unsupported(config: Mapping[str, Any], file: Path) -> None:
    """Raise what the settings alone show would not load. `timm` states an `architecture`, not a type."""
    if "model_type" in config:
        configured_module(config, file)
    elif "pretrained_cfg" in config and "swin" not in (name := str(config.get("architecture", "swin"))):
        raise UnknownModelError(f"{file} describes timm's {name}. Of timm's models, only Swin loads.", name)


def configured_module(config: Mapping[str, Any], file: Path) -> nn.Module:
    family, settings = family_of(config, file), flatten_dict(config, sep=".")
    with _blaming(file):
        for key, supported in family.assumed.items():
            if settings.get(key, supported) != supported:
                raise ConversionError(f"sets {key} to {settings[key]!r}; only {supported!r} is supported.")
        module = family.build(config)
        for (*_, size), value in flatten_dict(dataclasses.asdict(module.config)).items():
            if size in _LIMITS and np.sum(value) > _LIMITS[size]:
                raise ConversionError(f"claims a {size} of {value}, and the limit is {_LIMITS[size]}.")
        return module


def parameter_shapes(config: Mapping[str, Any], module: nn.Module, file: Path) -> Tree:
    with _blaming(file):
        return family_of(config, file).parameter_shapes(module)


def infer_config(
    found: Recognised, stated: Mapping[str, Any], chosen: Mapping[str, Any], file: Path
) -> dict[str, Any]:
    """A `config.json` from the shapes, then what `timm` has `stated`, then what the user has `chosen`."""
    family = FAMILIES[found.model_type]
    names = family.layouts[found.layout]
    shapes = Shapes(names.respelt(found.tensors, str(file)), names)
    with _blaming(file):
        settings = flatten_dict(family.infer(shapes), sep=".")
        if found.layout in ("timm", "Microsoft"):
            settings |= timm_settings(stated)
    if strange := [key for key in chosen if key not in settings]:
        raise ConversionError(f"{strange[0]} is not a setting of {file}. Choose from {', '.join(settings)}.")
    settings |= {key: parse_setting(value) for key, value in chosen.items()}

    if unknown := [f"--set {key}=... ({v.hint})" for key, v in settings.items() if isinstance(v, Unknown)]:
        raise ConversionError(
            f"{file} holds a {found.model_type} model, but shapes cannot tell all its settings. Put its "
            f"config.json beside it, or run `medseg convert` on it with {', '.join(unknown)}."
        )
    return {"model_type": found.model_type, **unflatten_dict(settings, sep=".")}


def parse_setting(value: Any) -> Any:
    """Text from a command line as a number, a boolean or a list, where it is one."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(f"[{value.strip('[]')}]" if "," in value else value)
    except ValueError:
        return value
