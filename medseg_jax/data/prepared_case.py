"""What a case becomes when it is prepared: the model's arrays, its packed truth, and a summary."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from medseg_jax.data.batch import IGNORED, Arrays
from medseg_jax.data.case import Case, Sample
from medseg_jax.data.checks.duplicates import SIDE, Miniature, is_blank, miniature_of
from medseg_jax.data.preprocessing import Preprocessing
from medseg_jax.data.samples import map_samples
from medseg_jax.data.volumes import middles_of
from medseg_jax.runtime.console import track


class Summary(NamedTuple):
    """What splitting needs of a case. A blank image has no `miniature`, and a volume only its middle's."""

    has_truth: bool = True
    is_blank: bool = False
    miniature: Miniature | None = None


@dataclasses.dataclass(frozen=True)
class PackedMask:
    """`spacing` is in millimetres between rows, between columns and, in a volume, between slices."""

    bits: bytes
    height: int
    width: int
    spacing: tuple[float, ...] | None = None
    ignored_bits: bytes = b""

    def unpack(self) -> Bool[np.ndarray, "h w"]:
        return self._unpacked(self.bits)

    def counted(self, prediction: Bool[np.ndarray, "h w"]) -> Bool[np.ndarray, "h w"]:
        """Without the pixels that count for nothing, which the truth lacks already."""
        return prediction & ~self._unpacked(self.ignored_bits) if self.ignored_bits else prediction

    def _unpacked(self, packed: bytes) -> Bool[np.ndarray, "h w"]:
        bits = np.frombuffer(zlib.decompress(packed), np.uint8)
        return np.unpackbits(bits, count=self.height * self.width).reshape(self.height, self.width).view(bool)


def prepare_each(
    cases: Sequence[Case], preprocessing: Preprocessing
) -> Iterator[tuple[Arrays, PackedMask, Summary]]:
    middles = {id(cases[index]) for index in middles_of(cases)}

    def prepare_one(case: Case, read: Callable[[], Sample]) -> tuple[Arrays, PackedMask, Summary]:
        sample = read()
        picture, truth, ignored = sample.picture, sample.truth, sample.ignored
        mask = preprocessing.target(truth)
        small = miniature_of(picture.image) if id(case) in middles else None
        blank = small is not None and is_blank(small)
        summary = Summary(bool(mask.any()), blank, None if blank else small)
        if ignored is not None:
            mask = np.where(preprocessing.target(ignored), IGNORED, mask)
        arrays = {**preprocessing.inputs(picture.image, sample.attribution), "mask": mask}
        packed = PackedMask(_packed(truth), truth.shape[0], truth.shape[1], picture.spacing, _packed(ignored))
        return arrays, packed, summary

    return track(map_samples(prepare_one, cases), len(cases), "Preparing")


def _packed(mask: Bool[np.ndarray, "h w"] | None) -> bytes:
    return b"" if mask is None else zlib.compress(np.packbits(mask).tobytes())


def encode_summaries(summaries: Sequence[Summary]) -> bytes:
    """Three flags for each, and then the miniatures. An archive would take two more copies of those."""
    flags = np.array([(*each[:2], each.miniature is not None) for each in summaries], bool)
    miniatures = (each.miniature for each in summaries if each.miniature is not None)
    return b"".join([flags.tobytes(), *(np.ascontiguousarray(each, np.uint8).data for each in miniatures)])


def decode_summaries(content: bytes, count: int) -> list[Summary]:
    flags = np.frombuffer(content, bool, 3 * count).reshape(count, 3).tolist()
    miniatures = iter(np.frombuffer(content, np.uint8, offset=3 * count).reshape(-1, SIDE, SIDE))
    return [Summary(truth, blank, next(miniatures) if has_one else None) for truth, blank, has_one in flags]
