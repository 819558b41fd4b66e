"""LViT's layout: `Train_Folder` and its like, each with `img`, `labelcol` and a workbook of prompts."""

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.formats.split_names import SPLITS
from medseg_jax.data.formats.tables import NoHeaderError, TableRow, is_table, read_table
from medseg_jax.data.layouts.folders import pair_up
from medseg_jax.data.layouts.qata import at_level
from medseg_jax.data.lookup import child, children, fold
from medseg_jax.data.options import Options


def read_lvit(root: epath.Path, options: Options) -> list[Case]:
    """A row may be in any of the workbooks, since `Train_Val_text.xlsx` serves two folders."""
    folders = {split: folder for split in SPLITS if (folder := child(root, f"{split}_folder"))}
    if not folders:
        return []
    rows = {folder: _rows_by_stem(folder, options) for folder in (root, *folders.values())}
    cases = []
    for split, folder in folders.items():
        paired = pair_up(child(folder, "img"), child(folder, "labelcol"), options)
        if not paired:
            options.problems.report(f"{folder} has no images in img/ with masks in labelcol/.")
        for case in paired:
            tables = (rows[folder], *rows.values())
            row = next(filter(None, (table.get(key) for table in tables for key in _keys(case))), None)
            cases.append(
                case.but(split=split, prompts=row.prompts if row else (), patient=row and row.patient)
            )
    present = {key for case in cases for key in _keys(case)}
    for row in (row for table in rows.values() for key, row in table.items() if key not in present):
        options.problems.remark(f"{row.where}: {row.cells['image']} is not in {root}.")
    return at_level(cases, root, options, has_sentences=any(rows.values()))


def _keys(case: Case) -> tuple[str, str]:
    return fold(stem_of(case.masks[0])), fold(case.name)


def _rows_by_stem(folder: epath.Path, options: Options) -> dict[str, TableRow]:
    rows: dict[str, TableRow] = {}
    for table in filter(is_table, children(folder)):
        for row in _prompt_rows(table, options):
            first = rows.setdefault(fold(stem_of(epath.Path(row.cells["image"]))), row)
            if first.cells.get("text") != row.cells.get("text"):
                options.problems.report(f"{row.where} gives another prompt than {first.where}. Keep one.")
    return rows


def _prompt_rows(table: epath.Path, options: Options) -> list[TableRow]:
    try:
        return [row for row in read_table(table, options.problems) if "text" in row.cells]
    except NoHeaderError:
        if "text" in table.name.lower():
            raise
        return []
