"""The splits, and what people call them."""

import functools
import re
from collections.abc import Collection, Sequence

from medseg_jax.errors import UserError, suggest

SPLITS = ("train", "val", "test")
# What the cases without a split are called, where they need a name.
UNSPLIT = "unsplit"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_WORD = "(training|train|validation|valid|val|testing|test)"
_FILLER = "(?:set|data|dataset|folder|split)"


@functools.lru_cache(maxsize=1024)
def split_named(name: str) -> str | None:
    """The split of a name that says nothing else, such as `TestSet`, `Train_Folder`, `testA` or `val 2`."""
    plain = re.sub(r"[\s_-]", "", name).lower()
    match = re.fullmatch(rf"{_SPLIT_WORD}{_FILLER}*(?:\d*|[a-d])", plain)
    return SPLIT_NAMES.get(match[1] if match else plain)


def splits_mentioned(name: str) -> set[str]:
    """Those among the words of a name such as `Train_Val_text.xlsx` or `ExternalTestSet`."""
    return set(filter(None, map(split_named, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))))


def parse_split_names(asked: str | Sequence[str] | None) -> list[str]:
    """From `"val,test"` or a list."""
    given = asked.split(",") if isinstance(asked, str) and asked else asked or ()
    names = list(dict.fromkeys(str(name).strip().lower() for name in given))
    for name in names:
        if name not in SPLITS:
            raise UserError(f"`split={name}` is not a split. {suggest(name, SPLITS)}")
    return names


def choose_split_names(
    asked: str | Sequence[str] | None, present: Collection[str], data: object
) -> list[str]:
    """Those `asked` for, or else test, or else val."""
    names = parse_split_names(asked) or ["test" if "test" in present else "val"]
    for name in names:
        if name not in present:
            others = ", ".join(other for other in SPLITS if other in present)
            remedy = f"Choose with `split` among: {others}." if others else "Leave `split` out."
            raise UserError(f"{data} has no {name} images. {remedy}")
    return names
