"""The masks that `score` compares with: loose files, those of a data set, or a program's list."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import Spacing, is_image, is_volume, stem_of
from medseg_jax.data.formats.mask_layers import Layer, layer_of_numbers, read_layer
from medseg_jax.data.formats.masks import Mask, select, union
from medseg_jax.data.formats.pictures import as_picture, read_image
from medseg_jax.data.formats.tables import is_table, read_table
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.layouts.folders import MASK_FOLDERS
from medseg_jax.data.lookup import child, children
from medseg_jax.data.records import (
    as_layer,
    field_of,
    is_path,
    is_record,
    name_given,
    patient_of,
    prompts_of,
    split_of,
)
from medseg_jax.data.samples import picture_of, readers_of
from medseg_jax.data.volumes import name_of, subject_of, volumes_of
from medseg_jax.errors import UserError
from medseg_jax.evaluation.pairing import Files, masks_in, names_of, without_images
from medseg_jax.runtime.threads import attempt
from medseg_jax.storage.files import absolute

# Its arrays have slices, of which a flat mask has one.
SpacedMask = tuple[Mask, Spacing | None]


@dataclasses.dataclass(frozen=True)
class ListedMask:
    """An array or a path from a program's list. `name` is for messages."""

    value: Any
    name: str


@dataclasses.dataclass(frozen=True)
class Truth:
    """`source` is the file whose grid it lies on, and `picture` gives a slice of its image, if known.

    `label` is what selects it in its files, which in a published layout need not be `data.label`.
    """

    name: str
    source: epath.Path
    aliases: Sequence[str]
    read: Callable[[], SpacedMask]
    picture: Callable[[int], Image.Image] | None
    subject: Hashable
    label: str | None
    split: str | None = None
    prompt: str = ""


def find_truths(root: epath.Path, settings: DataSettings) -> list[Truth]:
    loose = masks_in(root) if root.is_dir() else [(root,)] * is_image(root)
    # A data set may have pictures beside its folders or its table, and masks may have those beside them.
    if not loose or any(is_table(path) or path.is_dir() for path in children(root) if not is_image(path)):
        try:
            cases = read_cases(Folder(path=str(root)), settings)
            return [_of_cases(cases[volume.start : volume.stop]) for volume in volumes_of(cases)]
        except UserError:
            if not loose or child(root, *MASK_FOLDERS) or any(map(_names_masks, children(root))):
                raise
    return [_of_files(files, image, settings) for files, image in without_images(loose)]


def _names_masks(path: epath.Path) -> bool:
    """Whether it is a table with a column of masks, so that the pictures beside it may be scans."""
    rows = attempt(lambda: read_table(path)) if is_table(path) else []
    return not isinstance(rows, UserError) and any(row.cells.get("mask") for row in rows)


def listed_truths(items: Sequence[Any], settings: DataSettings) -> list[Truth]:
    """From arrays, paths, or records that have a `mask`."""

    def truth_of(index: int) -> Truth:
        item, where = items[index], f"mask {index}"
        record = item if is_record(item, "mask") else {"mask": item}
        mask, image = ListedMask(field_of(record, "mask"), where), field_of(record, "image")
        source, named = name_of_first(mask), epath.Path(image) if is_path(image) else name_of_first(mask)
        is_flat = image is not None and not is_volume(named)
        return Truth(
            name_given(record, stem_of(named)),
            source,
            names_of(named),
            functools.partial(_read_union, mask, source, settings),
            (lambda _: as_picture(image, settings.window or "robust").image) if is_flat else None,
            patient_of(record) or named,
            settings.label,
            split_of(record, where),
            next(iter(prompts_of(field_of(record, "text"), where)), ""),
        )

    return list(map(truth_of, range(len(items))))


def name_of_first(files: Files | ListedMask) -> epath.Path:
    if isinstance(files, ListedMask):
        return absolute(files.value) if is_path(files.value) else epath.Path(files.name)
    return files[0]


def layers_of(files: Files | ListedMask, grid: epath.Path) -> list[Layer]:
    """The parts of one mask, as slices. A volume must lie where `grid` does."""
    if isinstance(files, ListedMask) and not is_path(files.value):
        layers = [as_layer(files.value, name_of_first(files))]
        if layers[0].values.ndim == 3 and is_volume(grid):
            raise UserError(
                f"An array has no geometry to compare with that of {grid}. Give both as arrays, or as files."
            )
    else:
        paths = (name_of_first(files),) if isinstance(files, ListedMask) else files
        layers = [_read_on(grid, path) for path in paths]
    layers = [layer.but(values=layer.values.reshape(-1, *layer.values.shape[-2:])) for layer in layers]
    for layer in layers:
        require_one_size(layer.path, layer.values, layers[0].path, layers[0].values)
    return layers


def require_one_size(path: epath.Path, mask: np.ndarray, other_path: epath.Path, other: np.ndarray) -> None:
    if mask.shape != other.shape:
        sizes = [" × ".join(map(str, reversed(m.shape[len(m) == 1 :]))) for m in (mask, other)]
        raise UserError(
            f"{path} is {sizes[0]} pixels, but {other_path} is {sizes[1]}. "
            "Save both at the image's own size and orientation."
        )


def _read_union(files: Files | ListedMask, grid: epath.Path, settings: DataSettings) -> SpacedMask:
    layers = layers_of(files, grid)
    parts = [select(layer, settings.label, settings.ignore) for layer in layers]
    return union(parts, layers[0].values.shape), layers[0].spacing


def _read_on(grid: epath.Path, path: epath.Path) -> Layer:
    if not (is_volume(grid) and is_volume(path)):
        return read_layer(path)
    from medseg_jax.data.formats.nifti import read_geometry, read_volume

    wanted = read_geometry(grid)
    values, geometry = read_volume(path, wanted)
    if geometry.shape == wanted.shape and not geometry.coincides_with(wanted):
        raise UserError(f"{path} lies elsewhere in space than {grid}. Save it with that file's affine.")
    return layer_of_numbers(values, path).but(spacing=geometry.spacing)


def _of_files(files: Files, image: epath.Path | None, settings: DataSettings) -> Truth:
    read = functools.partial(_read_union, files, files[0], settings)
    picture = (lambda _: read_image(image, settings.window)) if image and not is_volume(image) else None
    named = image or files[0]
    return Truth(stem_of(named), files[0], names_of(named), read, picture, files[0], settings.label)


def _of_cases(cases: Sequence[Case]) -> Truth:
    def read() -> SpacedMask:
        # With the image, because the spacing is the image's.
        samples = (read_one() for _, read_one in readers_of(cases))
        parts = [(each.truth, each.ignored, each.labels, each.picture.spacing) for each in samples]
        truths, ignored, labels, spacings = zip(*parts, strict=True)
        if all(each is None for each in ignored):
            return Mask(np.stack(truths), None, labels[0]), spacings[0]
        left_out = [np.zeros_like(truths[0]) if each is None else each for each in ignored]
        return Mask(np.stack(truths), np.stack(left_out), labels[0]), spacings[0]

    def picture(index: int) -> Image.Image:
        return picture_of(cases[index]).image

    case = cases[0]
    aliases = [*names_of(case.image), name_of(case), *map(stem_of, case.masks[:1])]
    details = subject_of(case), case.label, case.split, case.prompt
    return Truth(name_of(case), case.image, aliases, read, picture, *details)
