"""From a grid of cells to rows under a header."""

import collections
import itertools
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from medseg_jax.data.formats import headings
from medseg_jax.data.formats.grids import UNCALCULATED, Grid, Line
from medseg_jax.data.problems import Problems
from medseg_jax.errors import UserError

_MAX_TITLE_ROWS = 50
# What spreadsheets, R, pandas and databases write where a value is missing.
_MISSING = re.compile(
    r"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|NV|WERT!|BEZUG!)|Err:5\d\d"
    r"|NA|<NA>|N/A|n/a|NaN|nan|NULL|null|\\N"
)
_NOBODY = ("unknown", "none", "missing", "-", "?")
# The columns that make a row with an image column the header.
_DECISIVE = {"mask", "text", "split", "patient", "value"}


class Sheet(NamedTuple):
    """`rows` have their place, their known cells by column, and their `others` by heading."""

    rows: list[tuple[str, dict[str, str], dict[str, str]]]
    name: str | None


class NoHeader(NamedTuple):
    """What a grid that is no table of cases begins with."""

    cells: list[list[str]]
    name: str | None


def read_sheet(where: str, grid: Grid, problems: Problems) -> Sheet | NoHeader:
    """The header is the first row with an image column, where a heading or the cells show another."""
    lines = (line for line in grid.lines if any(map(_as_text, line[1].values())))
    head, start = _up_to_header(lines, grid.may_be_prose)
    if start is not None:
        above, header = head[:start], _texts(head[start])
        sheet = _below(where, header, itertools.chain(head[start + 1 :], lines), grid.sheet, problems)
        if sheet is not None:
            for line in above:
                if len(line[1]) > 1 and any(map(_is_file_name, _texts(line).values())):
                    problems.report(
                        f"{where}, row {line[0]} is above the header. Move the header to the top."
                    )
            return sheet
    return NoHeader([list(_texts(line).values()) for line in head], grid.sheet)


def _up_to_header(lines: Iterator[Line], may_be_prose: bool) -> tuple[list[Line], int | None]:
    """The lines that were taken, and which of them may be the header."""
    head: list[Line] = []
    start = None
    try:
        for line in itertools.islice(lines, _MAX_TITLE_ROWS):
            head.append(line)
            names = {meaning[0] for meaning in map(headings.meaning_of, _texts(line).values()) if meaning}
            if "image" in names and names & _DECISIVE:
                return head, len(head) - 1
            if "image" in names and len(line[1]) > 1 and start is None:
                start = len(head) - 1
    except UserError:
        if start is not None or not may_be_prose:
            raise
    return head, start


def _below(
    where: str, header: dict[int, str], lines: Iterator[Line], name: str | None, problems: Problems
) -> Sheet | None:
    last, overlong = max(header), []
    body: list[tuple[Line, dict[int, str]]] = []
    columns: dict[int, dict[int, str]] = collections.defaultdict(dict)
    for line in lines:
        if max(cells := _texts(line)) > last:
            overlong.append(line[0])
        elif cells != header:
            for index, cell in cells.items():
                columns[index][len(body)] = cell
            body.append((line, cells))
    # A column of splits needs no heading.
    header = {index: header.get(index, "") for index in sorted({*header, *columns})}
    known, flags = headings.identify(where, header, columns), headings.split_flags(header, columns)
    if "image" not in known or not (flags or known.keys() & _DECISIVE):
        return None
    for number in overlong:
        remedy = "Give its last column a heading." if name else "Quote text that holds the separator."
        problems.report(f"{where}, row {number} has more cells than the header. {remedy}")

    # A column called label may still name masks, without their extension.
    rows, taken = [], {index for column, index in known.items() if column != "label"}
    for (number, values), cells in body:
        place = f"{where}, row {number}"
        with problems.skipping():
            own = {column: _cell(place, column, values.get(index)) for column, index in known.items()}
            if not own["image"]:
                raise UserError(f"{place} names no image. Fill it in or delete the row.")
            if flags and "split" not in own:
                own["split"] = _flagged_split(flags, header, cells)
            rows.append((place, own, {header[i]: cell for i, cell in cells.items() if i not in taken}))
    if "patient" in known:
        _require_every_patient(where, columns[known["patient"]], len(body), problems)
    return Sheet(rows, name)


def _cell(place: str, column: str, value: object) -> str:
    if value == UNCALCULATED and column not in ("label", "visit"):
        raise UserError(
            f"{place}: the {column} is a formula with no value yet. Open the workbook and save it."
        )
    if isinstance(value, dict | list) and column not in ("label", "visit"):
        raise UserError(f"{place}: the {column} is {reprlib.repr(value)}. Write it as text.")
    if column == "text" and not isinstance(value, str | None):
        raise UserError(
            f"{place}: the prompt is {reprlib.repr(value)}, which is not text. Write it in words."
        )
    text = _as_text(value)
    if column in ("image", "mask", "split"):
        return text
    return "" if _MISSING.fullmatch(text) or (column != "text" and text.lower() in _NOBODY) else text


def _flagged_split(flags: Mapping[int, str], header: Mapping[int, str], cells: Mapping[int, str]) -> str:
    """What nothing marks is train, unless a column for train says that it is not.

    Anything unclear is returned in words, to be refused by whoever needs the split.
    """
    marked = {flags[index] for index, cell in cells.items() if index in flags and headings.is_yes(cell)}
    if len(flags) == 1 and (heading := header[min(flags)]).lower().endswith("valid"):
        return f"only marked in {heading}, which may mean usable"
    if len(marked) == 1:
        return marked.pop()
    if marked:
        return " and ".join(sorted(marked))
    return "not train" if "train" in flags.values() else "train"


def _require_every_patient(where: str, patients: Mapping[int, str], count: int, problems: Problems) -> None:
    """Merged cells saved as text, like a list typed by hand, name each patient on their first row alone."""
    before_blank = sum(row + 1 < count and row + 1 not in patients for row in patients)
    if (
        0 in patients
        and len(set(patients.values())) == len(patients) > 1
        and 2 * before_blank > len(patients)
    ):
        problems.report(
            f"{where} seems to name each patient on their first row only. "
            "Name the patient in every row, or write unknown."
        )


def _is_file_name(cell: str) -> bool:
    return headings.names_a_file(cell) and cell.count(" ") < 2


def _texts(line: Line) -> dict[int, str]:
    return {index: text for index, value in line[1].items() if (text := _as_text(value))}


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else reprlib.repr(value) if isinstance(value, dict | list) else str(value)
