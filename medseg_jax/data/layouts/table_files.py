"""Which of a folder's files are its tables of cases, and which may be passed over."""

import functools
import re

from etils import epath

from medseg_jax.data.formats.headings import MASK_WORD
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.formats.split_names import split_named, splits_mentioned
from medseg_jax.data.formats.tables import NoHeaderError, TableRow, columns_hinted, is_table, read_table
from medseg_jax.data.layouts.folders import MASK_FOLDERS, MASK_STEMS
from medseg_jax.data.lookup import as_number, child, children, images_in, split_children
from medseg_jax.data.problems import Problems
from medseg_jax.errors import UserError
from medseg_jax.runtime.threads import attempt

_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".parquet")
_FOLDER_OF_LISTS = re.compile("split|imagesets|^lists?(?![a-z])|^meta(data)?$", re.I)
_FILES_TRIED = 16
_NAMED_AFTER = {"text": "prompt|caption|(?<![a-z])texts?(?![a-z])", "split": "split|^trainval"}


def tables_in(folder: epath.Path, problems: Problems | None = None) -> dict[epath.Path, list[TableRow]]:
    """Other tables, as of diagnoses, are passed over, unless they show something that these lack."""
    tables: dict[epath.Path, list[TableRow]] = {}
    others: list[tuple[set[str], str]] = []
    for path in children(folder):
        if is_table(path) and path.is_file():
            try:
                tables[path] = read_table(path, problems or Problems(collect=True))
            except NoHeaderError as refusal:
                if not path.name.startswith(("ISIC", "ISBI")):  # ISIC ships tables of all kinds.
                    hinted = _named_after(path).union(*map(columns_hinted, refusal.beginning))
                    others.append((hinted, str(refusal)))
                if any(_names_masks(grid.cells, folder) for grid in refusal.beginning):
                    raise UserError(
                        f"{path} seems to name masks. Call that column mask, or else move the file out."
                    ) from None
        elif _FOLDER_OF_LISTS.search(path.name) and (found := _list_of_splits_in(path)):
            others.append(({"split"}, f"{found} seems to give splits. Put them in a table in {folder}."))
        elif path.suffix.lower() in _UNREADABLE and not path.name.startswith((".", "~$")):
            others.append(({"text"} | _named_after(path), f"{path} cannot be read. Save it as XLSX."))
    present = {column for rows in tables.values() for row in rows[:1] for column in row.cells}
    if others and _has_folders_for_splits(folder):
        present.add("split")
    for hinted, message in others:
        if hinted - present - ({"mask"} if tables else set()):
            raise UserError(f"{message} If it has nothing to do with prompts or splits, move it out.")
    return tables


def splits_of(folder: epath.Path, tables: list[epath.Path]) -> list[str | None]:
    """Several tables in a folder go together only as `train.csv` and `test.csv` do."""
    if len(tables) == 1:
        return [None]
    mentioned = [splits_mentioned(table.stem) for table in tables]
    if any(len(each) != 1 for each in mentioned) or len(set().union(*mentioned)) < len(tables):
        names = ", ".join(table.name for table in tables)
        raise UserError(f"{folder} holds several tables ({names}). Join them, or give `data` the one to use.")
    return [each.pop() for each in mentioned]


def _names_masks(rows: list[list[str]], folder: epath.Path) -> bool:
    """Whether a column such as `label` names, without extensions, other masks than the images' names find."""
    if not rows or not any(map(MASK_WORD.search, rows[0])):
        return False
    masks = {stem_of(path) for path in images_in(child(folder, *MASK_FOLDERS))}

    def names_another(cells: list[str]) -> bool:
        usual = {pattern.format(stem_of(epath.Path(cell))) for cell in cells for pattern in MASK_STEMS[1:]}
        named = (cell for cell, heading in zip(cells, rows[0], strict=False) if MASK_WORD.search(heading))
        stems = [stem_of(epath.Path(cell)) for cell in cells]
        return any(c in masks and not as_number(c) and c not in usual and stems.count(c) == 1 for c in named)

    return any(map(names_another, rows[1:]))


def _list_of_splits_in(folder: epath.Path) -> epath.Path | None:
    """Such as `splits/test.txt` or `ImageSets/Segmentation/val.txt`."""
    paths = [
        path for inner in children(folder)[:_FILES_TRIED] for path in (inner, *children(inner)[:_FILES_TRIED])
    ]
    for path in filter(is_table, paths):
        rows = attempt(functools.partial(read_table, path))
        if "split" in _named_after(path) or (isinstance(rows, list) and "split" in rows[0].cells):
            return path
    return None


def _has_folders_for_splits(folder: epath.Path) -> bool:
    return bool(split_named(folder.name) or split_children(folder) or child(folder, "imagesTr"))


def _named_after(path: epath.Path) -> set[str]:
    columns = {column for column, words in _NAMED_AFTER.items() if re.search(words, path.stem, re.I)}
    # `test_ids.txt` lists a split, whereas `test_01.json` annotates an image.
    is_list = split_named(re.sub("(?i)list|ids|files|names|images", "", path.stem))
    return columns | {"split"} if is_list and not re.search(r"\d", path.stem) else columns
