"""Which of a table's columns is which, by its heading or else by what it holds."""

import re
from collections.abc import Mapping, Sequence

from medseg_jax.data.formats.images import IMAGE_SUFFIXES
from medseg_jax.data.formats.split_names import SPLIT_NAMES, split_named, splits_mentioned
from medseg_jax.errors import UserError

_NUMBER = "(id|identifier|no|nr|num|number|code|uid|key|ref|index|idx)"
_FILE = "(file|name|path|filename|filepath)s?"
_PERSON = "(anon|anonymous|pseudo|dicom|unique)?(patient|patiente|paciente|pat|pt|subject|subj|participant)"
# Each column's headings, in lower case and without spaces or punctuation. An earlier pattern's wins.
_HEADINGS = {
    "image": (
        "images?|img|image(name|path|file|id)|imgname|filename|file",
        f"(image|img|scan){_FILE}|(image|img){_NUMBER}|filepath|filenames|path",
    ),
    "mask": (
        "masks?|mask(name|path|file|id)|groundtruth|segmentation",
        "(mask|seg|gt|groundtruth|segmentation|label)(file|path|filename|filepath)s?",
    ),
    "text": ("text|prompts?|description|caption|report", "textprompt|(prompt|report)text|sentence|captions"),
    "split": ("split|set|subset", "(data|dataset|traintest)split|split(name|type)|partition"),
    "patient": (
        "(patient|subject)(id)?",
        f"{_PERSON}{_NUMBER}|(person|individual|animal){_NUMBER}|{_NUMBER}(patient|paciente)",
        f"{_PERSON}s?|person|pid|mrn|medicalrecord{_NUMBER}|(hospital|nhs){_NUMBER}|pseudonym",
        f"{_PERSON}s?name",
    ),
    # These stand in for a patient, and may be anything else, so the layout judges them.
    "visit": (f"case{_NUMBER}?", f"(study|exam|accession|video|clip|volume)(instance)?{_NUMBER}"),
    "value": ("(mask|label|pixel)(value|colou?r)s?",),
    "label": (f"labels?|label{_NUMBER}|masklabel", f"class{_NUMBER}?|colou?r|value"),
}
_PATTERN = re.compile(
    "|".join(
        f"(?P<{name}{rank}>{pattern})"
        for name, patterns in _HEADINGS.items()
        for rank, pattern in enumerate(patterns)
    )
)
MASK_WORD = re.compile("label|mask|seg|annot|target|truth|contour|(?<![a-z])(gt|roi)", re.I)
_TRUTHS = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", ""), False),
}
# A column's cells that are not empty, by their row.
Column = Mapping[int, str]


def meaning_of(heading: str) -> tuple[str, int] | None:
    """The column that it names, and its rank among that column's headings."""
    match = _PATTERN.fullmatch(_plain(heading))
    return (match.lastgroup[:-1], int(match.lastgroup[-1])) if match and match.lastgroup else None


def identify(where: str, header: Mapping[int, str], columns: Mapping[int, Column]) -> dict[str, int]:
    """The index of each known column. Overlooking one of splits or masks would spoil the result."""
    ranked: dict[str, list[tuple[int, int]]] = {}
    for index, heading in header.items():
        cells, meaning = list(columns[index].values()), meaning_of(heading)
        if meaning is None or meaning[0] in ("label", "visit"):
            if MASK_WORD.search(heading) and _are_files(cells):
                meaning = "mask", 0
            elif _are_splits(cells):
                meaning = "split", len(_HEADINGS["split"])
        elif meaning[0] == "mask" and _are_files(cells):
            meaning = "mask", 0
        if meaning:
            ranked.setdefault(meaning[0], []).append((meaning[1], index))

    found = {}
    for name, candidates in ranked.items():
        best = min(candidates)[0]
        found[name], *rivals = indices = [index for rank, index in candidates if rank == best]
        if name not in ("label", "visit") and any(columns[i] != columns[found[name]] for i in rivals):
            remedy = "Keep one, with a row for each mask" if name == "mask" else "Remove all but one"
            headings = ", ".join(header[index] for index in indices)
            raise UserError(f"{where} has several {name} columns ({headings}). {remedy}.")
    return found


def split_flags(header: Mapping[int, str], columns: Mapping[int, Column]) -> dict[int, str]:
    """The split of each column such as `is_test` that holds only yes and no."""
    flags = {}
    for index, heading in header.items():
        cells = columns[index].values()
        if (split := _split_in(heading)) and cells and all(cell.lower() in _TRUTHS for cell in cells):
            flags[index] = split
    return flags


def is_yes(cell: str) -> bool:
    return _TRUTHS[cell.lower()]


def names_a_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _split_in(heading: str) -> str | None:
    word = re.sub("^(is|in|for|usefor)|(set|split|flag)$", "", _plain(heading))
    return "test" if word in ("holdout", "heldout") else SPLIT_NAMES.get(word)


def _plain(heading: str) -> str:
    """Without a remark in brackets."""
    return re.sub(r"\([^()]*\)$|[\W_]", "", heading[:200]).lower()


def _are_files(cells: Sequence[str]) -> bool:
    return 2 * sum(map(names_a_file, cells)) > len(cells)


def _are_splits(cells: Sequence[str]) -> bool:
    """Mostly their names, or a few words with train, or with two splits. `valid` alone is a verdict."""
    distinct = set(cells)
    if {cell.lower() for cell in distinct} <= {"valid", "invalid"}:
        return False
    words = [cell for cell in distinct if len(cell) < 20 and not names_a_file(cell)]
    if len(distinct) <= 5 and (
        "train" in map(split_named, words) or len(set().union(*map(splits_mentioned, words))) > 1
    ):
        return True
    return 2 * sum(len(cell) < 20 and split_named(cell) is not None for cell in cells) > len(cells)
