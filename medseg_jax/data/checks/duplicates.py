"""The same or a near-identical image in two splits.

One matrix product of coarse outlines shortlists each image's likeliest twins. Phase correlation then judges
those by fine detail, which two chest X-rays do not share, however alike their outlines are.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int, UInt8
from PIL import Image

SIDE, _COARSE, _SHORTLIST = 64, 12, 5
# BUSI's copies with other marks or crops score above it, and different chest X-rays below 0.45.
NEAR = 0.55
# The cycles per image that count as detail, and how many of the miniature's pixels a copy may be shifted by.
_DETAIL, _MAX_SHIFT = (3, 20), 6
# The frequencies of a rougher outline, and how alike two such must be for `obvious_twins`.
_ROUGH, _OBVIOUS = 8, 0.8
# A scanner puts its frame and labels there.
_MARGIN = 6
_BLOCK, _LARGEST_UNTHREADED_PRODUCT = 128, 2**18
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
    return bool(miniature.min() == miniature.max())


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


def similar(known: Sequence[Miniature], others: Sequence[Miniature]) -> Iterator[tuple[int, int, float]]:
    """An index of `known`, one of `others`, and their similarity."""
    if not known or not others:
        return
    likeness = products_with(_outlines(known))
    for start, block in blocks(others):
        scores, details, rows = likeness(_outlines(list(block))), _details(block), np.arange(len(block))
        for _ in range(min(_SHORTLIST, len(known))):
            best: Int[np.ndarray, "n"] = scores.argmax(1)
            scores[rows, best] = -np.inf
            similarity = _correlation(details, _details(np.stack([known[index] for index in best])))
            for row in np.flatnonzero(similarity >= NEAR):
                yield int(best[row]), start + int(row), float(similarity[row])


def obvious_twins(miniatures: Sequence[Miniature]) -> Iterator[tuple[int, int, float]]:
    """As `similar` within one list, but quick: each image is tried with one of much the same outline."""
    if len(miniatures) < 2:
        return
    outlines = _outlines(miniatures, _ROUGH)
    likeness, pairs = products_with(outlines), set[tuple[int, ...]]()
    for start in range(0, len(outlines), _BLOCK):
        scores = likeness(outlines[start : start + _BLOCK])
        np.fill_diagonal(scores[:, start:], -np.inf)
        best = enumerate(scores.argmax(1).tolist())
        pairs.update(tuple(sorted((start + row, twin))) for row, twin in best if scores[row, twin] > _OBVIOUS)
    firsts, seconds = np.reshape(sorted(pairs), (-1, 2)).T.tolist()
    sides = (blocks([miniatures[index] for index in side]) for side in (firsts, seconds))
    for (start, first), (_, second) in zip(*sides, strict=True):
        for index, similarity in enumerate(_correlation(_details(first), _details(second)).tolist(), start):
            if similarity >= NEAR:
                yield firsts[index], seconds[index], similarity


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


def products_with(
    b: Float[np.ndarray, "m d"],
) -> Callable[[Float[np.ndarray, "n d"]], Float[np.ndarray, "n m"]]:
    """`a @ b.T`, in tiles too small to wake BLAS's threads, which would spin for longer than it takes."""
    side = math.isqrt(_LARGEST_UNTHREADED_PRODUCT // b.shape[1]) // 16 * 16

    def tiled(x: np.ndarray) -> np.ndarray:
        return np.pad(x, ((0, -len(x) % side), (0, 0))).reshape(-1, side, x.shape[1])

    right = np.ascontiguousarray(tiled(b).mT)

    def products(a: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n m"]:
        left = tiled(a)
        result = np.empty((len(left), side, len(right), side), np.float32)
        np.matmul(left[:, None], right, out=result.swapaxes(1, 2))
        return result.reshape(len(left) * side, -1)[: len(a), : len(b)]

    return products


def _outlines(miniatures: Sequence[Miniature], count: int = _COARSE) -> Float[np.ndarray, "n d"]:
    vectors = np.concatenate([cosine_transform(block, count) for _, block in blocks(miniatures)])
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
