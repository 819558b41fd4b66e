"""Messages name Python's arguments. While the command runs, they are shown with its flags instead."""

import contextlib
import re
from collections.abc import Iterator

_ARGUMENTS = (
    "controls|data|exclude|init|missing|out|prediction_label|resolution|split|text|tolerance"
    "|without_duplicates"
)
_in_command = False


@contextlib.contextmanager
def with_flags() -> Iterator[None]:
    global _in_command
    _in_command = True
    try:
        yield
    finally:
        _in_command = False


def for_reader(message: str) -> str:
    """In the command, `out` is --out, `missing=skip` is --missing skip, and `a.b=1` is --set a.b=1."""

    def flag(match: re.Match[str]) -> str:
        return " ".join(filter(None, ["--" + match[1].replace("_", "-"), match[2]]))

    if not _in_command:
        return message
    return re.sub(
        rf"`({_ARGUMENTS})(?:=([^`]*))?`", flag, re.sub(r"`(\w+\.\w+=[^`]*)`", r"--set \1", message)
    )
