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

SIDE, _COARSE, _SHORTLIST = 64, 12, 5
# BUSI's copies with other marks or crops score above it, and different chest X-rays below 0.45.
NEAR = 0.55
# The cycles per image that count as detail, and how many of the miniature's pixels a copy may be shifted by.
_DETAIL, _MAX_SHIFT = (3, 20), 6
# A scanner puts its frame and labels there.
_MARGIN = 6
_BLOCK = 128
Miniature = UInt8[np.ndarray, "s s"]


class Signature(NamedTuple):
    digest: bytes
    miniature: Miniature


class Pair(NamedTuple):
    """Indices of two images. `similarity` is 1 for identical ones."""

    first: int
    second: int
    similarity: float
    identical: bool


def miniature_of(image: Image.Image) -> Miniature:
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BOX))


def signature_of(image: Image.Image) -> Signature:
    """Of the pixels, so that a copy in another format has the same."""
    digest = hashlib.sha256(image.tobytes())
    digest.update(repr(image.size).encode())
    return Signature(digest.digest(), miniature_of(image))


def is_blank(miniature: Miniature) -> bool:
    """Such an image, as at the ends of a series, is a copy of nothing in particular."""
    content = miniature.tobytes()
    return content[1:] == content[:-1]


def find_duplicates(signatures: Mapping[int, Signature], splits: Sequence[Sequence[int]]) -> list[Pair]:
    """Pairs from two of the `splits`, which list keys of `signatures`. The earlier split's image is first."""
    pairs, splits = [], [[i for i in split if not is_blank(signatures[i].miniature)] for split in splits]
    for earlier, later in itertools.combinations(splits, 2):
        originals = {signatures[index].digest: index for index in reversed(earlier)}
        pairs += [Pair(originals[d], i, 1.0, True) for i in later if (d := signatures[i].digest) in originals]
        miniatures = ([signatures[index].miniature for index in split] for split in (earlier, later))
        for first, second, similarity in similar(*miniatures):
            if signatures[earlier[first]].digest != signatures[later[second]].digest:
                pairs.append(Pair(earlier[first], later[second], round(similarity, 3), False))
    return sorted(pairs, key=lambda pair: (not pair.identical, -pair.similarity, pair.first, pair.second))


def similar(
    known: Sequence[Miniature], others: Sequence[Miniature], shortlist: int = _SHORTLIST
) -> Iterator[tuple[int, int, float]]:
    """An index of `known`, one of `others`, and their similarity. No image of one list is its own twin."""
    if not known or not others:
        return
    outlines = np.concatenate([_outlines(block) for _, block in blocks(known)])
    for start, block in blocks(others):
        scores, details, rows = _outlines(block) @ outlines.T, _details(block), np.arange(len(block))
        if known is others:
            scores[rows, start + rows] = -np.inf
        for _ in range(min(shortlist, len(known) - (known is others))):
            best: Int[np.ndarray, "n"] = scores.argmax(1)
            scores[rows, best] = -np.inf
            similarity = _correlation(details, _details(np.stack([known[index] for index in best])))
            for row in np.flatnonzero(similarity >= NEAR):
                yield int(best[row]), start + int(row), float(similarity[row])


def blocks(miniatures: Sequence[Miniature]) -> Iterator[tuple[int, UInt8[np.ndarray, "n s s"]]]:
    return (
        (start, np.stack(miniatures[start : start + _BLOCK])) for start in range(0, len(miniatures), _BLOCK)
    )


def cosine_transform(miniatures: UInt8[np.ndarray, "n s s"], count: int) -> Float[np.ndarray, "n d"]:
    """The lowest `count` frequencies of each axis, weighted so that the very lowest do not dominate."""
    frequencies = np.arange(count)
    cosines = np.cos(np.pi * frequencies[:, None] * (np.arange(SIDE) + 0.5) / SIDE).astype(np.float32)
    weights = np.hypot(frequencies[:, None], frequencies).astype(np.float32)
    return (cosines @ miniatures.astype(np.float32) @ cosines.T * weights).reshape(len(miniatures), -1)


def _outlines(miniatures: UInt8[np.ndarray, "n s s"]) -> Float[np.ndarray, "n d"]:
    vectors = cosine_transform(miniatures, _COARSE)
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1)


def _waves(first: np.ndarray, second: np.ndarray) -> Complex[np.ndarray, "first second"]:
    """Rows of a Fourier matrix. So few frequencies and shifts count that a whole FFT would take longer."""
    return np.exp(2j * np.pi * np.outer(first, second) / SIDE).astype(np.complex64)


_DOWN, _ACROSS = np.arange(-_DETAIL[1], _DETAIL[1] + 1), np.arange(_DETAIL[1] + 1)
_CYCLES = np.hypot(_DOWN[:, None], _ACROSS)
_BAND = (_CYCLES.clip(*_DETAIL) == _CYCLES).astype(np.float32)


def _details(miniatures: UInt8[np.ndarray, "n s s"]) -> Complex[np.ndarray, "n down across"]:
    """The phases of fine frequencies, with the image fading out towards its margins."""
    values = miniatures[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN].astype(np.float32)
    values -= values.mean((1, 2), keepdims=True)
    places, fade = np.arange(values.shape[1]), np.hanning(values.shape[1]).astype(np.float32) ** 0.75
    across = (fade[:, None] * _waves(places, _ACROSS)).view(np.float32)
    spectrum = (_waves(_DOWN, places) * fade) @ (values @ across).view(np.complex64)
    return spectrum * (_BAND / (np.abs(spectrum) + 1e-2))


def _correlation(
    a: Complex[np.ndarray, "n down across"], b: Complex[np.ndarray, "n down across"]
) -> Float[np.ndarray, "n"]:
    shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
    mirrored = np.where(_ACROSS, 2, 1).astype(np.float32)  # Each stands for its negative too.
    by_shift = _waves(shifts, _DOWN) @ (a * b.conj()) @ (mirrored[:, None] * _waves(_ACROSS, shifts))
    return by_shift.real.max((1, 2)) / (_BAND * mirrored).sum()
