"""Tables as text, with commas, semicolons, tabs or bars between their cells."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator

from etils import epath

from medseg_jax.data.formats.grids import Grid, Line
from medseg_jax.errors import UserError

_LAST_LINE = "\ud800"  # No decoded text holds it.


def text_grids(path: epath.Path, content: bytes) -> Iterator[Grid]:
    """The file as each usual separator would split it. Bytes that are no text become lone surrogates."""
    try:
        text = content.decode(json.detect_encoding(content), "surrogateescape")
    except UnicodeDecodeError:
        raise not_text(path) from None
    may_be_prose = path.suffix.lower() == ".txt"
    return (Grid(_lines(path, text, separator), None, may_be_prose) for separator in ",;\t|")


def not_text(path: epath.Path) -> UserError:
    return UserError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as XLSX.")


def _lines(path: epath.Path, text: str, separator: str) -> Iterator[Line]:
    lines = itertools.chain(io.StringIO(text, newline=""), [_LAST_LINE])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    # A quote that never closes swallows the rows after it, up to the next quote or the last line.
    swallowed = re.compile(rf"[\r\n][^\r\n]*\.(png|jpe?g|tiff?|bmp|gif|dcm|nii|gz)\"?[{separator}]", re.I)
    try:
        for number, cells in enumerate(reader, start=1):
            if cells == [_LAST_LINE]:
                return
            if any(cell.endswith(_LAST_LINE) or swallowed.search(cell) for cell in cells):
                raise UserError(f"{path} has an unclosed quotation mark in row {number}. Close or remove it.")
            yield number, {index: cell for index, cell in enumerate(cells) if cell}
    except csv.Error as error:
        raise UserError(f"{path} cannot be read at line {reader.line_num} ({error}).") from error
