"""What no mask shows alone: whether the labels of a data set mean the same in all its files."""

from collections.abc import Iterable, Iterator, Sequence

from medseg_jax.data.formats.labels import VISIBLE, WHITE, parse_labels, written
from medseg_jax.data.formats.masks import Labels, covers_border
from medseg_jax.data.formats.soft_edges import are_alike

# Large targets touch the border, but over a data set they cover far less of it than this.
_MOST_OF_THE_BORDER = 2 / 3
# The ways to write a mask that is on or off.
ON = frozenset({1, WHITE, 2**16 - 1})


def label_problems(seen: Iterable[tuple[Labels | None, str]]) -> Iterator[str]:
    """From each mask's labels and its prompt, in the data set's order."""
    prompted = [(labels, prompt) for labels, prompt in dict.fromkeys(seen) if labels]
    unnamed = [(labels, prompt) for labels, prompt in prompted if labels.label is None and labels.only]
    yield from _differing(unnamed)
    yield from _inverted([labels for labels, _ in unnamed])
    yield from _unaccounted([labels for labels, _ in prompted if labels.label is not None])


def differing_labels(masks: Sequence[Labels], key: str) -> Iterator[str]:
    """Of masks that have one label each. `key` is the setting that would name them."""
    one = min(masks, key=lambda labels: labels.leeway, default=None)
    if one and (other := next((each for each in masks if not _agree(one, each)), None)):
        names = [written([labels.only or 0]) for labels in (one, other)]
        yield (
            f"The labels differ between files: {one.path} has {names[0]} and {other.path} has {names[1]}. "
            f"Choose one with `{key}={names[0]}`, or join them with "
            f"`{key}={written({labels.only or 0 for labels in masks})}`."
        )


def _agree(one: Labels, other: Labels) -> bool:
    return _meaning(one) == _meaning(other) or are_alike(one.only or 0, other.only or 0, other.leeway)


def _meaning(labels: Labels) -> int | None:
    return WHITE if labels.only in ON else labels.only


def _differing(masks: Sequence[tuple[Labels, str]]) -> Iterator[str]:
    pairs = {(_meaning(labels), prompt) for labels, prompt in masks}
    # Where each label has a prompt of its own, such as liver and tumour, the prompts have named them.
    if not len(pairs) == len({label for label, _ in pairs}) == len({prompt for _, prompt in pairs}):
        yield from differing_labels([labels for labels, _ in masks], "data.label")


def _inverted(masks: Sequence[Labels]) -> Iterator[str]:
    if sum(labels.border for labels in masks) > _MOST_OF_THE_BORDER * len(masks):
        worst = max(masks, key=lambda labels: labels.border)
        finding = f"In masks such as {worst.path}, the label covers most of the image's border"
        yield str(covers_border(finding, worst.only or WHITE))


def _unaccounted(masks: Sequence[Labels]) -> Iterator[str]:
    """Among numbered classes, 255 is seldom one more: it is a border to ignore, or another tool's 1."""
    named = frozenset().union(*(parse_labels(labels.label) for labels in masks))
    if not any(labels.has_target for labels in masks):
        return
    for labels in (each for each in masks if each.ignore is None):
        label, wanted = labels.label, parse_labels(labels.label)
        if WHITE in labels.others and WHITE not in named and max(wanted) < VISIBLE and 0 not in wanted:
            yield (
                f"{labels.path} has the value 255, which data.label ({label}) leaves open. If it is the "
                f"target too, use `data.label={label},255`. If it marks pixels to leave out, use "
                "`data.ignore=255`, and if it is background, `data.ignore=none`."
            )
            return
        if named == {WHITE} and labels.others == {1} and not labels.has_target:
            yield (
                f"{labels.path} has the value 1, where other masks have 255. If both are the target, use "
                "`data.label=1,255`. If 1 is background, use `data.ignore=none`."
            )
            return
