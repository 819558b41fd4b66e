"""Tables of images, masks and prompts, as people and spreadsheets save them."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from medseg_jax.data.formats.images import IMAGE_SUFFIXES
from medseg_jax.data.formats.json_tables import json_grid
from medseg_jax.data.formats.split_names import SPLIT_NAMES
from medseg_jax.data.problems import Problems
from medseg_jax.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", ".jsonl")
MAX_TABLE_BYTES = 500_000_000
# Far beyond any text encoder's length, so that a vast prompt is refused before it is tokenised.
MAX_PROMPT_CHARACTERS = 20_000
_MAX_TITLE_ROWS = 50
# Each column's accepted headings, in lower case and without spaces or punctuation.
_HEADINGS = {
    "image": (
        "image",
        "images",
        "img",
        "imagename",
        "imagepath",
        "imagefile",
        "imgname",
        "imageid",
        "filename",
        "file",
    ),
    "mask": ("mask", "masks", "maskname", "maskpath", "maskfile", "maskid", "groundtruth", "segmentation"),
    "text": ("text", "prompt", "prompts", "description", "caption", "report"),
    "split": ("split", "set", "subset"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
}
_COLUMNS = {heading: column for column, headings in _HEADINGS.items() for heading in headings}


class NoHeaderError(UserError):
    """The file has no header with an image column, so it is some other table."""


class NotATableError(NoHeaderError):
    """JSON of another shape, such as the boxes that come with Kvasir-SEG."""


@dataclasses.dataclass(frozen=True)
class TableRow:
    """`cells` has a key for each known column of the table; `where` names the row in messages."""

    where: str
    cells: dict[str, str]

    @property
    def prompts(self) -> tuple[str, ...]:
        return (text,) if (text := clean_prompt(self.cells.get("text", ""), self.where)) else ()

    @property
    def patient(self) -> str | None:
        return clean_text(self.cells.get("patient", "")).casefold() or None


def is_table(path: epath.Path) -> bool:
    """Hidden files and Excel's lock files are not."""
    return path.suffix.lower() in TABLE_SUFFIXES and not path.name.startswith((".", "~$"))


def clean_text(text: str) -> str:
    """One spelling for text that looks the same: composed accents and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def clean_prompt(text: str, where: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UserError(
            f"{where}: the prompt is longer than {MAX_PROMPT_CHARACTERS:,} characters. Shorten it."
        )
    return clean_text(text)


def read_table(path: epath.Path, problems: Problems | None = None) -> list[TableRow]:
    """The rows below the first one that has an image column and another known one."""
    if not path.is_file():
        raise UserError(f"The table {path} does not exist.")
    _limit_size(path, path.stat().length)
    for lines in _grids(path):
        for _, cells in itertools.islice(lines, _MAX_TITLE_ROWS):
            columns = list(map(_column_of, cells))
            if "image" in columns and len(set(columns) - {None}) > 1:
                return _rows(path, cells, columns, lines, problems or Problems())
    raise NoHeaderError(f"{path} has no header row. It needs a column image, with text or mask or both.")


def _column_of(heading: str) -> str | None:
    return _COLUMNS.get(re.sub(r"[\W_]", "", heading).lower())


def _limit_size(path: epath.Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise UserError(f"{path} holds more than {MAX_TABLE_BYTES // 10**6} MB. Split it into several.")


def _grids(path: epath.Path) -> Iterator[Iterator[tuple[int, list[str]]]]:
    """Each way to read the file, as numbered rows."""
    if (suffix := path.suffix.lower()) in (".json", ".jsonl"):
        if not (grid := json_grid(path, lambda heading: _column_of(heading) is not None)):
            raise NotATableError(f"{path} is no table. It needs a list of objects with image and text.")
        yield iter(grid)
    else:
        yield from (enumerate(g, start=1) for g in (_sheets(path) if suffix == ".xlsx" else _delimited(path)))


def _rows(
    path: epath.Path,
    header: list[str],
    columns: list[str | None],
    lines: Iterable[tuple[int, list[str]]],
    problems: Problems,
) -> list[TableRow]:
    width = max(index for index, heading in enumerate(header) if heading.strip()) + 1
    body = []
    for number, cells in lines:
        where, cells = f"{path}, row {number}", [cell.strip() for cell in cells]
        if any(cells[width:]):
            problems.report(f"{where} has more cells than the header. Quote text that holds the separator.")
        elif any(cells) and cells != [heading.strip() for heading in header]:
            body.append((where, cells + [""] * (width - len(cells))))
    if not body:
        raise UserError(f"{path} has no rows below its header.")

    columns = columns[:width]
    for index in range(width):
        columns[index] = columns[index] or _recognise(
            header[index], [cells[index] for _, cells in body], columns
        )
    for column in _HEADINGS:
        if len(rivals := [h for h, c in zip(header, columns, strict=False) if c == column]) > 1:
            raise UserError(f"{path} has several {column} columns ({', '.join(rivals)}). Remove all but one.")
    rows = [
        TableRow(where, {c: cell for c, cell in zip(columns, cells, strict=False) if c})
        for where, cells in body
    ]
    for nameless in (row for row in rows if not row.cells["image"]):
        problems.report(f"{nameless.where} names no image. Fill it in or delete the row.")
    return [row for row in rows if row.cells["image"]]


def _recognise(heading: str, cells: Sequence[str], named: Sequence[str | None]) -> str | None:
    """A column known by what it holds. Overlooking a split would put test images into training."""
    if "split" not in named and 2 * sum(c.lower() in SPLIT_NAMES for c in cells) > sum(map(bool, cells)):
        return "split"
    holds_files = all(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells)
    return (
        "mask"
        if "mask" not in named and holds_files and re.search(r"label|gt|mask|seg|annot", heading, re.I)
        else None
    )


def _delimited(path: epath.Path) -> Iterator[Iterator[list[str]]]:
    """The file as each usual separator would split it; only the right one yields a header."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as XLSX.") from None
    for separator in ",;\t|":
        yield _split(path, text, separator)


def _split(path: epath.Path, text: str, separator: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            # A quote that never closes swallows the rows after it.
            if any(
                re.search(rf"[\r\n].*\.(png|jpe?g|tiff?|bmp|dcm|nii|gz)\"?[{separator}]", c, re.I)
                for c in cells
            ):
                raise UserError(f"{path} has an unclosed quotation mark before line {reader.line_num}.")
            yield cells
    except csv.Error as error:
        raise UserError(f"{path} cannot be read at line {reader.line_num} ({error}).") from error


def _sheets(path: epath.Path) -> Iterator[Iterator[list[str]]]:
    import openpyxl  # Slow to import, and most tables are text.

    def as_text(rows: Iterable[Sequence[object]]) -> Iterator[list[str]]:
        with _reading_workbook(path):  # A sheet is parsed as its rows are asked for.
            yield from (["" if cell is None else str(cell) for cell in cells] for cells in rows)

    with _reading_workbook(path):
        content = io.BytesIO(path.read_bytes())
        _limit_size(path, sum(member.file_size for member in zipfile.ZipFile(content).infolist()))
        workbook = openpyxl.load_workbook(content, read_only=True, data_only=True)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs record a wrong extent, which would cut rows off.
        yield as_text(sheet.iter_rows(values_only=True))


@contextlib.contextmanager
def _reading_workbook(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # From the archive, the XML parser or openpyxl.
        raise UserError(f"{path} is not an Excel workbook ({error}). Save it again as XLSX.") from error
