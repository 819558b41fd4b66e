"""The sheets of an Excel workbook, at a cost that goes by the cells it holds, wherever they lie."""

import bisect
import io
import warnings
import zipfile
from typing import Any

from etils import epath
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from medseg_jax.data.formats.grids import UNCALCULATED, Grid, Line, limit_repeats, limit_size
from medseg_jax.errors import UserError


class _Parser(WorkSheetParser):
    """openpyxl's public rows have a cell for every gap, and in read-only mode nothing of merged cells."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell = super().parse_cell(element)
        if cell["value"] is None and cell["data_type"] == "n" and element.find(FORMULA_TAG) is not None:
            cell["value"] = UNCALCULATED
        return cell


def workbook_grids(path: epath.Path, content: bytes) -> list[Grid]:
    try:
        limit_size(path, sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()))
        with warnings.catch_warnings(action="ignore"):  # About formatting that openpyxl could not save again.
            reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
            reader.read()
            if len(reader.wb.sheetnames) < len(reader.parser.sheets):  # openpyxl passes over it.
                raise ValueError("a sheet is missing")
            return [Grid(_lines(path, sheet), sheet.title) for sheet in reader.wb.worksheets]
    except UserError:
        raise
    except Exception as error:  # From the archive, the XML parser or openpyxl.
        cause = str(error.__cause__ or error).partition("\n")[0][:100]
        raise UserError(f"{path} is not an Excel workbook ({cause}). Save it again as XLSX.") from error


def _lines(path: epath.Path, sheet: Any) -> list[Line]:
    rows: dict[int, dict[int, object]] = {}
    with sheet._get_source() as source:
        book = sheet.parent
        parser = _Parser(source, sheet._shared_strings, True, book.epoch, book._date_formats)
        for number, cells in parser.parse():
            if values := {cell["column"] - 1: cell["value"] for cell in cells if cell["value"] is not None}:
                rows.setdefault(number, {}).update(values)

    # A merged cell's value is stored in its first row alone.
    numbers, repeats = sorted(rows), 0
    for span in parser.merged_cells.mergeCell if parser.merged_cells else ():
        if (value := rows.get(span.min_row, {}).get(span.min_col - 1)) is not None:
            below = numbers[bisect.bisect(numbers, span.min_row) : bisect.bisect(numbers, span.max_row)]
            limit_repeats(path, repeats := repeats + len(below))
            for number in below:
                rows[number][span.min_col - 1] = value
    return [(number, rows[number]) for number in numbers]
