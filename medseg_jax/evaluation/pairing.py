"""Finding, by its name, the prediction that goes with a mask."""

import collections
import re
from collections.abc import Iterable, Sequence

from etils import epath

from medseg_jax.data.formats.images import is_image, stem_of
from medseg_jax.data.lookup import children, fold
from medseg_jax.errors import UserError

Files = tuple[epath.Path, ...]
_WORD = "(?:mask|segmentation|seg|label|gt|prediction|pred)s?"
_AFFIXES = re.compile(rf"^(?:{_WORD}[_-])+(?=.)|(?<=.)(?:[_. -]{_WORD})+$")
_FURTHER_MASK = re.compile(r"(.+_mask)_\d+")


def bare(stem: str) -> str:
    """`Scan_Mask` and `pred_scan` are both `scan`."""
    return _AFFIXES.sub("", fold(stem))


def masks_in(folder: epath.Path) -> list[Files]:
    """Each mask's files: `x_mask_1` is a further part of `x_mask`, as in BUSI."""
    paths = list(filter(is_image, children(folder)))
    stems = {fold(stem_of(path)) for path in paths}
    firsts: list[epath.Path] = []
    further: dict[str, list[epath.Path]] = collections.defaultdict(list)
    for path in paths:
        match = _FURTHER_MASK.fullmatch(fold(stem_of(path)))
        (further[match[1]] if match and match[1] in stems else firsts).append(path)
    return [(path, *further[fold(stem_of(path))]) for path in firsts]


def without_images(masks: Sequence[Files]) -> list[tuple[Files, epath.Path | None]]:
    """The masks, each with its image if that lies beside it: `x` is the image where there is an `x_mask`."""
    stems = [fold(stem_of(files[0])) for files in masks]
    marked = {
        bare(stem) for stem in stems if bare(stem) != stem and "pred" not in stem.replace(bare(stem), "")
    }
    images = {stem: files[0] for stem, files in zip(stems, masks, strict=True) if stem in marked}
    return [(files, images.get(bare(s))) for s, files in zip(stems, masks, strict=True) if s not in images]


def names_of(image: epath.Path) -> list[str]:
    """What a prediction of `image` may be called. `predict` uses the longer ones where stems clash."""
    return [*("_".join(image.parts[-depth:]) for depth in range(len(image.parts) - 1, 0, -1)), stem_of(image)]


class Predictions:
    def __init__(self, masks: Sequence[Files]) -> None:
        self._by_name = collections.defaultdict(list)
        for files in masks:
            self._by_name[bare(stem_of(files[0]))].append(files)
        # nnU-Net's images end in their channel, and its masks do not.
        channels = {name.removesuffix("_0000"): files for name, files in self._by_name.items()}
        self._by_name.update(channels | self._by_name)
        self._count = len(masks)
        self._taken: dict[Files, str] = {}

    @property
    def left_over(self) -> int:
        return self._count - len(self._taken)

    def take(self, names: Iterable[str], truth: str) -> Files | None:
        """The prediction with the first of `names` that any has. `truth` is for messages."""
        found = next(filter(None, (self._by_name.get(bare(name)) for name in names)), None)
        if found is None:
            return None
        if len(found) > 1:
            raise UserError(
                f"The prediction for {truth} could be {found[0][0]} or {found[1][0]}. Move one away."
            )
        if found[0] in self._taken:
            raise UserError(
                f"{found[0][0]} could be the prediction for {self._taken[found[0]]} or for {truth}. "
                "Score those apart, or give them different names."
            )
        self._taken[found[0]] = truth
        return found[0]
