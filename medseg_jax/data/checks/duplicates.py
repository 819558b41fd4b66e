"""The same or a near-identical image in two splits.

One matrix product of coarse outlines shortlists each image's likeliest twins. Phase correlation then judges
those by fine detail, which two chest X-rays do not share, however alike their outlines are.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int, UInt8
from PIL import Image

_SIDE, _COARSE, _SHORTLIST = 64, 12, 5
# BUSI's copies with other marks or crops score above it, and different chest X-rays below 0.45.
NEAR = 0.55
# The cycles per image that count as detail, and how many of the miniature's pixels a copy may be shifted by.
_DETAIL, _MAX_SHIFT = (3, 20), 6
_BLOCK = 256


class Signature(NamedTuple):
    digest: bytes
    miniature: UInt8[np.ndarray, "s s"]


class Pair(NamedTuple):
    """Indices of two images. `similarity` is 1 for identical ones."""

    first: int
    second: int
    similarity: float
    identical: bool


def signature_of(image: Image.Image) -> Signature:
    """Of the pixels, so that a copy in another format has the same."""
    digest = hashlib.sha256(image.tobytes())
    digest.update(repr(image.size).encode())
    small = image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX)
    return Signature(digest.digest(), np.asarray(small))


def find_duplicates(signatures: Mapping[int, Signature], splits: Sequence[Sequence[int]]) -> list[Pair]:
    """Pairs from two of the `splits`, which list keys of `signatures`. The earlier split's image is first."""
    pairs = []
    for earlier, later in itertools.combinations(filter(None, splits), 2):
        originals = {signatures[index].digest: index for index in reversed(earlier)}
        pairs += [Pair(originals[d], i, 1.0, True) for i in later if (d := signatures[i].digest) in originals]
        miniatures = ([signatures[index].miniature for index in split] for split in (earlier, later))
        for first, second, similarity in _similar(*miniatures):
            if signatures[earlier[first]].digest != signatures[later[second]].digest:
                pairs.append(Pair(earlier[first], later[second], round(similarity, 3), False))
    return sorted(pairs, key=lambda pair: (not pair.identical, -pair.similarity, pair.first, pair.second))


def _similar(known: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> Iterator[tuple[int, int, float]]:
    outlines = np.concatenate([_outlines(block) for _, block in _blocks(known)])
    for start, block in _blocks(others):
        scores, details, rows = _outlines(block) @ outlines.T, _details(block), np.arange(len(block))
        for _ in range(min(_SHORTLIST, len(known))):
            best: Int[np.ndarray, "n"] = scores.argmax(1)
            scores[rows, best] = -np.inf
            similarity = _correlation(details, _details(np.stack([known[index] for index in best])))
            for row in np.flatnonzero(similarity >= NEAR):
                yield int(best[row]), start + int(row), float(similarity[row])


def _blocks(miniatures: Sequence[np.ndarray]) -> Iterator[tuple[int, UInt8[np.ndarray, "n s s"]]]:
    return (
        (start, np.stack(miniatures[start : start + _BLOCK])) for start in range(0, len(miniatures), _BLOCK)
    )


def _outlines(miniatures: UInt8[np.ndarray, "n s s"]) -> Float[np.ndarray, "n d"]:
    """Unit vectors of the lowest cosine frequencies, weighted so that the very lowest do not dominate."""
    frequencies = np.arange(_COARSE)
    cosines = np.cos(np.pi * frequencies[:, None] * (np.arange(_SIDE) + 0.5) / _SIDE).astype(np.float32)
    weights = np.hypot(frequencies[:, None], frequencies).astype(np.float32)
    vectors = (cosines @ miniatures.astype(np.float32) @ cosines.T * weights).reshape(len(miniatures), -1)
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1)


def _band() -> Float[np.ndarray, "s f"]:
    cycles = _SIDE * np.hypot(np.fft.fftfreq(_SIDE)[:, None], np.fft.rfftfreq(_SIDE))
    return ((cycles >= _DETAIL[0]) & (cycles <= _DETAIL[1])).astype(np.float32)


def _details(miniatures: UInt8[np.ndarray, "n s s"]) -> Complex[np.ndarray, "n s f"]:
    """The phases of fine frequencies. The margins, where a scanner puts its frame and labels, fade out."""
    fade = np.pad(np.hanning(_SIDE - 12), 6).astype(np.float32) ** 0.75
    values = miniatures.astype(np.float32)
    middle = values[:, 6:-6, 6:-6].mean((1, 2), keepdims=True)
    spectrum = np.fft.rfft2((values - middle) * np.outer(fade, fade))
    return spectrum * (_band() / (np.abs(spectrum) + 1e-2))


def _correlation(a: Complex[np.ndarray, "n s f"], b: Complex[np.ndarray, "n s f"]) -> Float[np.ndarray, "n"]:
    shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
    return np.fft.irfft2(a * b.conj())[:, shifts][:, :, shifts].max((1, 2)) / np.fft.irfft2(_band())[0, 0]
