"""Tables of images, masks and prompts, as people and spreadsheets save them."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

from etils import epath

from medseg_jax.data.formats import headings
from medseg_jax.data.formats.grids import limit_size
from medseg_jax.data.formats.json_tables import json_grid
from medseg_jax.data.formats.sheets import NoHeader, Sheet, read_sheet
from medseg_jax.data.formats.split_names import split_named, splits_mentioned
from medseg_jax.data.formats.text_tables import not_text, text_grids
from medseg_jax.data.problems import Problems
from medseg_jax.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".json", ".jsonl")
# Far beyond any text encoder's length, so that a vast prompt is refused before it is tokenised.
MAX_PROMPT_CHARACTERS = 20_000
_PROSE = re.compile("read.?me|licen[cs]e|citation|changelog|requirements", re.I)
_SURROGATE = re.compile("[\ud800-\udfff]")


class NoHeaderError(UserError):
    """The file is no table of cases. `beginning` has the cells of its first rows, read in any way."""

    def __init__(self, message: str, beginning: Sequence[NoHeader] = ()) -> None:
        super().__init__(message)
        self.beginning = beginning


@dataclasses.dataclass(frozen=True)
class TableRow:
    """`cells` has a key for each known column, and `others` the rest by heading. `where` is for messages."""

    where: str
    cells: dict[str, str]
    others: dict[str, str]

    @property
    def prompts(self) -> tuple[str, ...]:
        return (text,) if (text := clean_prompt(self.cells.get("text", ""), self.where)) else ()

    @property
    def patient(self) -> str | None:
        return clean_text(self.cells.get("patient", "")).casefold() or None

    @property
    def split(self) -> str | None:
        if "split" not in self.cells:
            return None
        if (split := split_named(self.cells["split"])) is None:
            raise UserError(
                f"{self.where}: the split is {self.cells['split']!r}. "
                "Write train, val or test in a column split."
            )
        return split


def is_table(path: epath.Path) -> bool:
    """Hidden files, Excel's lock files and a README are not."""
    suffix = path.suffix.lower()
    is_prose = suffix == ".txt" and _PROSE.search(path.name)
    return suffix in TABLE_SUFFIXES and not path.name.startswith((".", "~$")) and not is_prose


def clean_text(text: str) -> str:
    """One spelling for text that looks the same: composed accents and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def clean_prompt(text: str, where: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UserError(
            f"{where}: the prompt is longer than {MAX_PROMPT_CHARACTERS:,} characters. Shorten it."
        )
    if _SURROGATE.search(text):
        raise UserError(f"{where}: the prompt is not UTF-8 text. Type it again.")
    return clean_text(text)


def read_table(path: epath.Path, problems: Problems | None = None) -> list[TableRow]:
    """The rows below the header, of every sheet that has one."""
    if not path.is_file():
        raise UserError(f"The table {path} does not exist.")
    limit_size(path, path.stat().length)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}).") from error
    problems = problems or Problems()
    earlier = len(problems.found)
    read = _read_sheets(path, content, problems)
    sheets, others = [s for s in read if isinstance(s, Sheet)], [s for s in read if isinstance(s, NoHeader)]
    if not sheets:
        raise NoHeaderError(
            f"{path} has no header row. It needs a column image, with text, mask or split.", others
        )
    rows = _joined(path, [sheet for sheet in sheets if sheet.rows])
    if not rows and len(problems.found) == earlier:
        raise UserError(f"{path} has no rows below its header.")
    if any(_SURROGATE.search(cell) for row in rows for cell in row.cells.values()):
        raise not_text(path)
    for other in others:
        _require_no_cases(path, other, rows)
    return rows


def columns_hinted(grid: NoHeader) -> set[str]:
    """What the headings or cells of something that is no table of cases show that it has."""
    top = [cells for cells in grid.cells if len(cells) > 1][:3]
    hinted = {m[0] for cells in top for cell in cells if (m := headings.meaning_of(cell))}
    # Patients matter only beside something that names an image.
    if not any(re.fullmatch("(?i)name|id|scan|slice", cell) for cells in top for cell in cells):
        hinted.discard("patient")
    if 2 * sum(any(map(split_named, cells)) for cells in grid.cells) > len(grid.cells):
        hinted.add("split")
    if grid.cells and len(grid.cells[0]) > 1 and all(any(map(headings.names_a_file, c)) for c in grid.cells):
        hinted.add("text")  # Rows without any header.
    sentences = sum(any(cell.count(" ") > 2 for cell in cells) for cells in grid.cells)
    if "image" in hinted and 2 * sentences >= len(grid.cells):
        hinted.add("text")
    return hinted & {"mask", "text", "split", "patient"}


def _read_sheets(path: epath.Path, content: bytes, problems: Problems) -> list[Sheet | NoHeader]:
    if (suffix := path.suffix.lower()) in (".xlsx", ".xlsm"):
        from medseg_jax.data.formats.workbooks import workbook_grids  # Slow to import.

        grids = workbook_grids(path, content)
        places = [f"{path}, sheet {grid.sheet}" if len(grids) > 1 else str(path) for grid in grids]
        return [read_sheet(place, grid, problems) for place, grid in zip(places, grids, strict=True)]
    if suffix in (".json", ".jsonl"):
        if (grid := json_grid(path, content)) is None:
            raise NoHeaderError(f"{path} is no table. It needs a list of objects with image and text.")
        return [read_sheet(str(path), grid, problems)]
    attempts: list[Sheet | NoHeader] = []
    for grid in text_grids(path, content):  # Only the right separator yields a header.
        if isinstance(sheet := read_sheet(str(path), grid, problems), Sheet):
            return [sheet]
        attempts.append(sheet)
    return attempts


def _joined(path: epath.Path, sheets: list[Sheet]) -> list[TableRow]:
    """Among several sheets, names give the splits. Others may not repeat rows, as an old copy would."""
    splits = [splits_mentioned(sheet.name or "") for sheet in sheets]
    are_splits = any(splits) and len(sheets) > 1
    rows: list[TableRow] = []
    first: dict[tuple[str, ...], Sheet] = {}
    for sheet, mentioned in zip(sheets, splits, strict=True):
        split = min(mentioned) if len(mentioned) == 1 else sheet.name or ""
        for where, cells, others in sheet.rows:
            if are_splits:
                cells["split"] = cells.get("split") or split
            key = cells["image"], cells.get("mask", ""), cells.get("value") or cells.get("label", "")
            if (other := first.setdefault((*key, split if are_splits else ""), sheet)) is not sheet:
                raise UserError(
                    f"{where} repeats {key[0]} from the sheet {other.name}. Keep one of the sheets."
                )
            rows.append(TableRow(where, cells, others))
    if len({frozenset(s.rows[0][1].keys() & {"text", "split", "patient"}) for s in sheets}) > 1:
        names = ", ".join(str(sheet.name) for sheet in sheets)
        raise UserError(f"The sheets of {path} ({names}) have different columns. Give them all the same.")
    return rows


def _require_no_cases(path: epath.Path, other: NoHeader, rows: Sequence[TableRow]) -> None:
    """A sheet without a header is passed over only if nothing in it belongs to the table."""
    named = {cell for row in rows for cell in row.cells.values()}
    files = {cell for cells in other.cells for cell in cells if headings.names_a_file(cell)}
    lacking = columns_hinted(other) - {"text", *(rows[0].cells if rows else ())}
    if other.cells and (split_named(other.name or "") or files - named or lacking):
        raise UserError(
            f"{path}, sheet {other.name} has no header row like the table's. Add one, or remove the sheet."
        )
