"""What each kind of table file is read into, before its headings mean anything."""

from collections.abc import Iterable
from typing import NamedTuple

from etils import epath

from medseg_jax.errors import UserError

MAX_TABLE_BYTES = 500_000_000
# Lists and merged cells repeat a value, which lets a small file stand for a vast table.
MAX_REPEATED_CELLS = 2_000_000
# The value of a formula that no spreadsheet has calculated yet.
UNCALCULATED = "=?"
# A row's number, and the values of its cells by column. Empty ones may be left out.
Line = tuple[int, dict[int, object]]


class Grid(NamedTuple):
    """`sheet` is its name in a workbook. A `.txt` file `may_be_prose`, with quotation marks anywhere."""

    lines: Iterable[Line]
    sheet: str | None = None
    may_be_prose: bool = False


def limit_size(path: epath.Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise UserError(f"{path} holds more than {MAX_TABLE_BYTES // 10**6} MB. Split it into several.")


def limit_repeats(path: epath.Path, count: int) -> None:
    if count > MAX_REPEATED_CELLS:
        raise UserError(
            f"{path} repeats more than {MAX_REPEATED_CELLS:,} cells in lists or by merging. "
            "Write out a row for each case."
        )
