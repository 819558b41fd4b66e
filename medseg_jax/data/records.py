"""Cases from a program's own records: mappings or objects with `image`, `mask` and `text`."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from etils import epath
from PIL import Image

from medseg_jax.config.settings import DataSettings
from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import is_volume, read_content, stem_of
from medseg_jax.data.formats.mask_layers import Layer, layer_of, read_layer
from medseg_jax.data.formats.pictures import as_array, as_picture
from medseg_jax.data.formats.split_names import SPLIT_NAMES
from medseg_jax.data.formats.tables import clean_prompt
from medseg_jax.data.layouts.completion import complete
from medseg_jax.data.options import Options
from medseg_jax.data.patients import Patient
from medseg_jax.data.problems import Problems
from medseg_jax.data.samples import mask_of
from medseg_jax.errors import UserError
from medseg_jax.storage.files import PathLike, absolute
from medseg_jax.storage.hashes import fingerprint

# A data folder or table, several of those, or records.
Data = PathLike | Iterable[Any]


@dataclasses.dataclass(frozen=True, slots=True)
class InMemory:
    """`fetch` asks the user's sequence again, so one that loads its records lazily is never held whole."""

    fetch: Callable[[], Any]
    digests: tuple[str, str]

    def read(self, case: Case) -> Sample:
        record = self.fetch()
        try:
            picture = as_picture(field_of(record, "image"), case.window)
        except UserError as error:
            raise UserError(f"In {case.image}: {error}") from None
        layer = as_layer(field_of(record, "mask"), epath.Path(f"the mask of {case.image}"))
        if layer.values.shape[:-2] == (1,):  # PyTorch's masks have a channel first.
            layer = layer.but(values=layer.values[0])
        truth, ignored, labels = mask_of(case, picture, layer)
        return Sample(picture, truth, None, ignored, labels)


def is_path(value: object) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def is_one_image(value: object) -> bool:
    """As against many: a third axis as short as a colour's is taken for channels."""
    shape: Sequence[int] = getattr(value, "shape", ()) if hasattr(value, "dtype") else ()
    return isinstance(value, Image.Image) or len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))


def each_of(items: Any) -> Iterator[Any]:
    """By index where there is a length, as PyTorch's data sets expect.

    An iterator's arrays are copied, since it may fill one buffer again and again.
    """
    if _is_indexed(items):
        return (items[index] for index in range(len(items)))
    return (item.copy() if isinstance(item, np.ndarray) else item for item in items)


def name_given(record: Any, otherwise: str) -> str:
    return otherwise if (name := field_of(record, "name")) is None else str(name)


def as_sequence(items: Any, argument: str) -> Sequence[Any]:
    """Anything with a length and indices stays as it is."""
    is_iterable = (_is_indexed(items) or isinstance(items, Iterable)) and getattr(items, "ndim", 1) != 0
    # A set has no order to pair things by.
    if isinstance(items, Mapping | set | frozenset) or hasattr(items, "columns") or not is_iterable:
        raise UserError(
            f"{argument} must be a path or a sequence, such as a list, not {type(items).__name__}."
        )
    items = items if _is_indexed(items) else list(each_of(items))
    if not len(items):
        raise UserError(f"{argument} is empty.")
    return items


def field_of(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)


def is_record(value: Any, field: str) -> bool:
    return not isinstance(value, np.ndarray) and field_of(value, field) is not None


def as_layer(mask: Any, name: epath.Path) -> Layer:
    return read_layer(absolute(mask)) if is_path(mask) else layer_of(mask, name)


def prompts_of(text: Any, where: str) -> tuple[str, ...]:
    """From one prompt, several, or None."""
    text = text.tolist() if isinstance(text, np.ndarray) else text
    texts = [] if text is None else text if isinstance(text, list | tuple) else [text]
    if wrong := [each for each in texts if not isinstance(each, str)]:
        raise UserError(f"{where}: a prompt must be a string, not {wrong[0]!r}.")
    return tuple(clean_prompt(each, where) for each in texts)


def split_of(record: Any, where: str) -> str | None:
    name = field_of(record, "split")
    if name is not None and str(name).lower() not in SPLIT_NAMES:
        raise UserError(f"{where}: the split is {name!r}. Write train, val or test.")
    return None if name is None else SPLIT_NAMES[str(name).lower()]


def patient_of(record: Any) -> str | None:
    patient = field_of(record, "patient")
    is_blank = patient is None or patient != patient or not str(patient)  # NaN too.
    return None if is_blank else Patient(str(patient))


def read_records(records: Sequence[Any], settings: DataSettings) -> list[Case]:
    """Records of two paths are read as a table's rows are."""
    lock, cases = threading.Lock(), []

    def fetcher(index: int) -> Callable[[], Any]:
        def fetch() -> Any:
            with lock:  # A user's sequence need not be thread-safe.
                return records[index]

        return fetch

    for index in range(len(records)):
        cases.append(_case_of(records[index], f"record {index}", fetcher(index), settings))
    options = Options(settings.prompts, settings.label, settings.window, Problems())
    in_files = [case for case in cases if not case.source]
    completed = complete(in_files, epath.Path(), options) if in_files else []
    return [case.but(ignore=settings.ignore) for case in completed + [c for c in cases if c.source]]


def _case_of(record: Any, where: str, fetch: Callable[[], Any], settings: DataSettings) -> Case:
    image, mask = field_of(record, "image"), field_of(record, "mask")
    if image is None or mask is None:
        raise UserError(
            f"In `data`, {where} has no {'image' if image is None else 'mask'}. Each record is a dictionary "
            "or an object with image, mask and text, and perhaps split and patient."
        )
    text = field_of(record, "text") if settings.text is None else settings.text
    prompts = tuple(each for each in prompts_of(text, where) if each or settings.text is not None)
    details = (prompts, split_of(record, where), patient_of(record), settings.label)
    if is_path(image) and is_path(mask):
        return Case(
            name_given(record, stem_of(epath.Path(image))), absolute(image), (absolute(mask),), *details
        )
    if is_path(image) and is_volume(epath.Path(image)):
        raise UserError(f"{image} is a volume, so the mask of {where} must be a NIfTI file too.")
    # A rule's name is left out, since a run begins before it has one and resumes with it.
    reading = (
        settings.window if isinstance(settings.window, tuple) else None,
        *filter(None, [settings.ignore]),
    )
    digests = _digest(image, where), fingerprint(_digest(mask, where), settings.label, *reading)
    case = Case(name_given(record, where), epath.Path(where), (), *details)
    return case.but(window=settings.window, source=InMemory(fetch, digests))


def _digest(value: Any, where: str) -> str:
    if is_path(value):
        return fingerprint(read_content(absolute(value)))
    array = as_array(value, f"An image or mask of {where}")
    return fingerprint(array, array.shape, array.dtype.str)


def _is_indexed(items: Any) -> bool:
    return hasattr(items, "__len__") and hasattr(items, "__getitem__")
