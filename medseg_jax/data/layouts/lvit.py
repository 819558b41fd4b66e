"""LViT's layout, and MedCLIPSeg's: `Train_Folder` and its like, with workbooks of prompts."""

from collections.abc import Sequence

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.formats.split_names import splits_mentioned
from medseg_jax.data.formats.tables import NoHeaderError, TableRow, is_table, read_table
from medseg_jax.data.layouts.folders import (
    IMAGE_FOLDERS,
    MASK_FOLDERS,
    MASK_STEMS,
    masks_of,
    remark_on_unused,
)
from medseg_jax.data.layouts.qata import at_level
from medseg_jax.data.layouts.table_splits import within
from medseg_jax.data.lookup import ImageFinder, as_posix, child, children, fold, images_in, split_children
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError

Rows = dict[str, list[TableRow]]


def read_lvit(root: epath.Path, options: Options) -> list[Case]:
    """A row may be in any of the workbooks, since `Train_Val_text.xlsx` serves two folders."""
    if not (folders := split_children(root, "_folder")):
        return []
    homes = (root, child(root, "prompts_folder", "prompts", "prompt"), *(folder for _, folder in folders))
    tables = {table: _rows_by_stem(table, options) for h in homes for table in filter(is_table, children(h))}
    finder, cases = ImageFinder(), []
    for split, folder in folders:
        images, masks = child(folder, "img", *IMAGE_FOLDERS), child(folder, "labelcol", *MASK_FOLDERS)
        if not images_in(images):
            options.problems.report(f"{folder} has no images in img/ with masks in labelcol/.")
        # Splits may number their images alike, so a folder's own tables come first.
        own = [rows for table, rows in tables.items() if table.parent == folder]
        named = [rows for table, rows in tables.items() if split in splits_mentioned(table.stem)]
        for image in images_in(images):
            with options.problems.skipping():
                rows: Sequence[TableRow | None] = _rows_of(image, (own, named, list(tables.values())))
                cases += [_case_of(image, masks, row, split, finder, options) for row in rows or [None]]
        remark_on_unused(masks, cases, "has no image of the same name", options)
    present = {key for case in cases for key in _keys(case.image)}
    for key, (row, *_) in (item for rows in tables.values() for item in rows.items()):
        if key not in present:
            options.problems.remark(f"{row.where}: {row.cells['image']} is not in {root}.")
    return at_level(cases, root, options, has_sentences=any(tables.values()))


def _case_of(
    image: epath.Path,
    masks: epath.Path | None,
    row: TableRow | None,
    split: str,
    finder: ImageFinder,
    options: Options,
) -> Case:
    if row is None:
        return Case(stem_of(image), image, masks_of(image, masks, finder), (), split, label=options.label)
    if "mask" not in row.cells:
        own = masks_of(image, masks, finder)
    elif mask := finder.find_written(row.cells["mask"], masks, image.parent.parent):
        own = (mask,)
    else:
        raise UserError(f"{row.where}: the mask {row.cells['mask']!r} is not in {masks}.")
    return Case(
        stem_of(image),
        image,
        own,
        row.prompts,
        within(split, row.split, row.where),
        row.patient,
        options.label,
    )


def _keys(image: epath.Path) -> list[str]:
    """A row may name the mask."""
    return [fold(pattern.format(stem_of(image))) for pattern in MASK_STEMS]


def _rows_of(image: epath.Path, choices: tuple[list[Rows], ...]) -> list[TableRow]:
    """From the first of the `choices` of tables that has any. Each mask has one prompt."""
    keys = _keys(image)
    for tables in choices:
        by_mask: dict[str | None, TableRow] = {}
        for row in (row for rows in tables for key in keys for row in rows.get(key, ())):
            if (first := by_mask.setdefault(row.cells.get("mask"), row)).prompts != row.prompts:
                raise UserError(f"{row.where} gives another prompt than {first.where}. Keep one.")
        if by_mask:
            return list(by_mask.values())
    return []


def _rows_by_stem(table: epath.Path, options: Options) -> Rows:
    rows: Rows = {}
    try:
        for row in read_table(table, options.problems):
            if "text" in row.cells:
                rows.setdefault(fold(stem_of(epath.Path(as_posix(row.cells["image"])))), []).append(row)
    except NoHeaderError:
        if "text" in table.name.lower():
            raise
    return rows
