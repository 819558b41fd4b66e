"""A user's own table of images, masks and prompts."""

import os
import posixpath
from collections.abc import Sequence

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.headings import MASK_WORD
from medseg_jax.data.formats.images import is_dicom, stem_of
from medseg_jax.data.formats.tables import TableRow, is_table, read_table
from medseg_jax.data.layouts.folders import IMAGE_FOLDERS, MASK_FOLDERS, masks_of, remark_on_unused
from medseg_jax.data.layouts.table_files import splits_of, tables_in
from medseg_jax.data.layouts.table_labels import with_labels
from medseg_jax.data.layouts.table_splits import splits_from_paths, within
from medseg_jax.data.lookup import ImageFinder, as_number, as_posix, child, fold, is_absolute
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError
from medseg_jax.storage.files import absolute


def read_table_of_cases(root: epath.Path, options: Options) -> list[Case] | None:
    """`root` is the table, or the folder that holds it."""
    if not root.is_file():
        tables = tables_in(root, options.problems)
    elif is_table(root):
        tables = {root: read_table(root, options.problems)}
    else:
        raise UserError(f"{root} is neither a folder nor a table (CSV, TSV, XLSX or JSON).")
    if not tables:
        return None
    options.require_level(root, "full", "word")
    cases = []
    for (table, rows), split in zip(tables.items(), splits_of(root, list(tables)), strict=True):
        cases += _cases_of(table, rows, split, options)
    if root.is_dir():
        remark_on_unused(child(root, *IMAGE_FOLDERS), cases, "has no usable row in the table", options)
    return cases


class _Files:
    """Finds what rows name: beside the table, or else beside the file that it is a link to."""

    def __init__(self, table: epath.Path) -> None:
        homes = dict.fromkeys((table.parent, absolute(table).parent))
        self._folders = {
            column: [folder for home in homes for folder in (child(home, *usual), home) if folder]
            for column, usual in (("image", IMAGE_FOLDERS), ("mask", MASK_FOLDERS))
        }
        self._masks = next(filter(None, (child(home, *MASK_FOLDERS) for home in homes)), None)
        self._finder = ImageFinder()
        self._foreign: dict[epath.Path, str] = {}

    def named(self, row: TableRow, column: str, name: str) -> epath.Path:
        if not name:
            raise UserError(f"{row.where} names no mask. Name one, which may be empty, or delete the row.")
        if (path := self._finder.find_written(name, *self._folders[column])) is None:
            raise UserError(f"{row.where}: the {column} {name!r} is not in {self._folders[column][0]}.")
        # Two files of another machine are not one file of this.
        other = self._foreign.setdefault(path, name) if is_absolute(name) else name
        if other != name and len({posixpath.dirname(fold(as_posix(each))) for each in (name, other)}) > 1:
            raise UserError(
                f"{row.where}: {name} and {other} both fit {path}. Write the paths they have now."
            )
        return path

    def masks(self, row: TableRow, image: epath.Path, heading: str | None) -> tuple[epath.Path, ...]:
        """Those in the row's column of masks, which may be under `heading`, or else those of its name."""
        if "mask" in row.cells or heading is not None:
            name = row.cells["mask"] if heading is None else row.others.get(heading, "")
            return (self.named(row, "mask", name),)
        return masks_of(image, self._masks, self._finder)

    def heading_of_masks(self, rows: Sequence[TableRow]) -> str | None:
        """That of an unknown column which names the masks, where none is known to."""
        if not rows or "mask" in rows[0].cells:
            return None
        sample = rows[:: len(rows) // 16 + 1]
        found = [
            heading
            for heading in dict.fromkeys(heading for row in sample for heading in row.others)
            if self._are_masks([(row, row.others[heading]) for row in sample if heading in row.others])
        ]
        if found and (len(found) > 1 or not MASK_WORD.search(found[0])):
            raise UserError(
                f"{rows[0].where}: the column {' or '.join(found)} seems to name masks. "
                "Call it mask if it does, or else remove it."
            )
        return found[0] if found else None

    def _are_masks(self, cells: Sequence[tuple[TableRow, str]]) -> bool:
        """Whether they name files among masks, and any but those that the image's name would find."""
        differs = False
        for row, name in cells:
            if as_number(name) or "://" in name:
                return False
            path = self._finder.find_written(name, *self._folders["mask"])
            if path is None or not MASK_WORD.search(os.path.join(path.parent.name, path.name)):
                return False
            differs |= path.parent != self._masks or stem_of(path) != stem_of(epath.Path(row.cells["image"]))
        return differs


def _cases_of(table: epath.Path, rows: list[TableRow], outer: str | None, options: Options) -> list[Case]:
    files, cases, used = _Files(table), [], []
    heading = files.heading_of_masks(rows)
    for row in rows:
        with options.problems.skipping():
            image = files.named(row, "image", row.cells["image"])
            if image in (masks := files.masks(row, image, heading)):
                raise UserError(f"{row.where}: the image and the mask are the same file, {image}.")
            split, patient = within(outer, row.split, row.where), row.patient or _visit(row, image)
            cases.append(Case(stem_of(image), image, masks, row.prompts, split, patient, options.label))
            used.append(row)
    if cases and not cases[0].split:
        splits = splits_from_paths(table.parent, [c.image for c in cases], [r.cells["image"] for r in used])
        if "train" in splits and None in splits:
            options.problems.report(
                f"{used[splits.index(None)].where}: its folder names no split, unlike those of other rows. "
                "Add a column split."
            )
        cases = [case.but(split=split) if split else case for case, split in zip(cases, splits, strict=True)]
    return with_labels(cases, used, options)


def _visit(row: TableRow, image: epath.Path) -> str | None:
    """A numbered case or study stands in for its patient, unless the file names one."""
    visit = row.cells.get("visit", "")
    return visit.casefold() if any(map(str.isdigit, visit)) and not is_dicom(image) else None
