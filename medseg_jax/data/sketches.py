"""32 bytes by which an image is known after it was resized or recompressed, and which do not show it.

Each bit is the sign of a fixed random sum of the image's coarse frequencies.
Models store them, so they must not change.
"""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import UInt64

from medseg_jax.data.checks.duplicates import Miniature, blocks, cosine_transform, products_with

_BITS, _FREQUENCIES = 256, 24
# Copies at half the size or a JPEG quality of 40 differ in up to 31, and two chest X-rays in over 50.
_MAX_DIFFERING_BITS = 38


def sketches_of(miniatures: Sequence[Miniature]) -> list[str]:
    seeded = hashlib.shake_128(b"medseg-jax sketch").digest(_FREQUENCIES**2 * _BITS // 8)
    signs = np.unpackbits(np.frombuffer(seeded, np.uint8)).reshape(_BITS, -1).astype(np.float32) * 2 - 1
    project, sketches = products_with(signs), list[str]()
    for _, block in blocks(miniatures):
        values = cosine_transform(block, _FREQUENCIES)
        # The root keeps a few strong edges, such as a scanner's frame, from deciding every bit.
        sums = project(np.copysign(np.sqrt(np.abs(values)), values))
        sketches += [row.tobytes().hex() for row in np.packbits(sums > 0, axis=1)]
    return sketches


def are_among(miniatures: Sequence[Miniature], sketches: Collection[str]) -> list[bool]:
    if not sketches:
        return [False] * len(miniatures)
    known = np.ascontiguousarray(_words("".join(sketches)).T)
    distances = (
        np.bitwise_count(known ^ _words(each).T).sum(0, np.uint16) for each in sketches_of(miniatures)
    )
    return [bool(each.min() <= _MAX_DIFFERING_BITS) for each in distances]


def _words(sketches: str) -> UInt64[np.ndarray, "n words"]:
    return np.frombuffer(bytes.fromhex(sketches), np.uint64).reshape(-1, _BITS // 64)
