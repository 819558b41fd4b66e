"""Whose tensors a file holds, told from their names."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from conversion.errors import ConversionError
from conversion.families import FAMILIES
from conversion.name_table import summarise
from conversion.tensor_files import Tensors

# Keys under which training scripts keep a model, often beside its optimiser.
_CONTAINERS = ("model.", "state_dict.", "model_state_dict.")
_DEEPEST_NESTING = 4
# What `DataParallel`, `torch.compile`, FSDP, activation checkpointing and PEFT put around any part.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module|base_model\.model|base_layer)\."
)
# Each encoder has one of these, so they show where to look in a larger model.
_FIRST_WEIGHTS = tuple(
    f"{names.rules[0].torch}.weight" for family in FAMILIES.values() for names in family.layouts.values()
)


class Recognised(NamedTuple):
    """`tensors` are the model's own, without their `prefix`. No rule names the `unknown` ones."""

    model_type: str
    layout: str
    tensors: Tensors
    prefix: str
    known: int
    unknown: list[str]


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def unwrapped(tensors: Tensors, file: Path) -> Tensors:
    plain = {plain_name(name): tensor for name, tensor in tensors.items()}
    if len(plain) < len(tensors):
        raise ConversionError(f"{file} holds some tensors twice, in and outside a wrapper. Save one model.")
    return plain


def recognise(tensors: Tensors, expected: Collection[str], file: Path) -> Recognised | None:
    """The one model that the file holds. A larger model is refused, with a list of its encoders."""
    whole = _best((_under(tensors, prefix, expected) for prefix in _containers(tensors)), expected)
    encoders = _encoders(tensors, expected)
    parts = [each for each in encoders if each.prefix and not (whole and each.prefix == whole.prefix)]
    if whole and not whole.unknown:
        # Another of its type is a copy, such as a running average.
        parts = [
            p for p in parts if p.model_type != whole.model_type and not p.prefix.startswith(whole.prefix)
        ]
    if not parts:
        return whole
    beside = whole.unknown if whole else []
    if not whole and len(parts) == 1:
        beside = [n for n in tensors if n.endswith(".weight") and not n.startswith(parts[0].prefix)]
        if not beside:
            return parts[0]
    more = f"{summarise('unexpected', beside)} beside an encoder" if beside else "several encoders"
    raise ConversionError(f"{file} holds a larger model, with {more}. {_choices(encoders)}")


def choose(tensors: Tensors, prefix: str, expected: Collection[str], file: Path) -> Recognised:
    """The encoder under `prefix`, which may leave out wrappers and the keys that lead to the model."""
    wanted = plain_name(f"{prefix.strip('.')}.")
    named = (_under(tensors, container + wanted, expected) for container in _containers(tensors))
    exact = next(filter(None, named), None)
    if exact and not exact.unknown:
        return exact
    encoders = _encoders(tensors, expected)
    matching = [each for each in encoders if f".{wanted}" in f".{each.prefix}"]
    if len(matching) == 1:
        return matching[0]
    if exact and not matching:
        return exact
    raise ConversionError(
        f"{file} has {'several encoders' if matching else 'no encoder'} under {prefix}. {_choices(encoders)}"
    )


def _choices(encoders: Iterable[Recognised]) -> str:
    listed = ", ".join(f"{each.prefix[:-1]} ({each.model_type})" for each in encoders if each.prefix)
    if not listed:
        return "It holds none as a part of a larger model, so give no prefix."
    return (
        "Choose one with `medseg convert --prefix`, and give a text encoder's tokenizer with --tokenizer. "
        f"The prefixes are: {listed}."
    )


def _containers(tensors: Tensors, outer: str = "") -> Iterator[str]:
    yield outer
    for key in _CONTAINERS if outer.count(".") < _DEEPEST_NESTING else ():
        if any(name.startswith(outer + key) for name in tensors):
            yield from _containers(tensors, outer + key)


def _encoders(tensors: Tensors, expected: Collection[str]) -> list[Recognised]:
    found = {}
    for name in tensors:
        if name.endswith(_FIRST_WEIGHTS):
            prefixes = ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))]
            fits = filter(None, (_under(tensors, prefix, expected) for prefix in prefixes))
            if best := _best((fit for fit in fits if _begins_with(fit, name)), expected):
                found[best.prefix] = best
    return list(found.values())


def _begins_with(encoder: Recognised, name: str) -> bool:
    """Whether `name` is the encoder's first weight, and not that of another beside or inside it."""
    names = FAMILIES[encoder.model_type].layouts[encoder.layout]
    inside = name.removeprefix(encoder.prefix)
    spellings = map(names.spelling, (inside, f"{last_part(encoder.prefix)}.{inside}"))
    return f"{names.rules[0].torch}.weight" in spellings


def last_part(prefix: str) -> str:
    return prefix[:-1].rpartition(".")[2]


def _under(tensors: Tensors, prefix: str, expected: Collection[str]) -> Recognised | None:
    """The best of the layouts that know most of the names under `prefix`."""
    inside = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    # A prefix's last part may be the layout's own, as `image_encoder` and `roberta` are.
    last = last_part(prefix)
    views = [{f"{last}.{name}": t for name, t in inside.items()}, inside] if prefix else [inside]
    fits = (
        Recognised(model_type, layout, view, prefix, *names.coverage(view))
        for view in views
        for model_type, family in FAMILIES.items()
        for layout, names in family.layouts.items()
    )
    return _best((fit for fit in fits if fit.known > len(fit.unknown)), expected)


def _best(candidates: Iterable[Recognised | None], expected: Collection[str]) -> Recognised | None:
    """Ties go to an `expected` family, and then to the first."""
    return max(
        filter(None, candidates),
        key=lambda each: (each.known, each.model_type in expected, -len(each.unknown)),
        default=None,
    )
