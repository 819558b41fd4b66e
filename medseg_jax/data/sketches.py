"""32 bytes by which an image is known after it was resized or recompressed, and which do not show it.

Each bit is the sign of a fixed random sum of the image's coarse frequencies.
Models store them, so they must not change.
"""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool, Float, UInt8

from medseg_jax.data.checks.duplicates import Miniature, blocks, cosine_transform

_BITS, _FREQUENCIES = 256, 24
# Copies at half the size or a JPEG quality of 40 differ in up to 31, and two chest X-rays in over 50.
_MAX_DIFFERING_BITS = 38


def sketches_of(miniatures: Sequence[Miniature]) -> list[str]:
    seeded = hashlib.shake_128(b"medseg-jax sketch").digest(_FREQUENCIES**2 * _BITS // 8)
    projection, sketches = _signs(seeded), list[str]()
    for _, block in blocks(miniatures):
        values = cosine_transform(block, _FREQUENCIES)
        # The root keeps a few strong edges, such as a scanner's frame, from deciding every bit.
        sums = np.copysign(np.sqrt(np.abs(values)), values)[:, None] @ projection
        bits: UInt8[np.ndarray, "n bytes"] = np.packbits(sums[:, 0] > 0, axis=1)
        sketches += [row.tobytes().hex() for row in bits]
    return sketches


def are_among(miniatures: Sequence[Miniature], sketches: Collection[str]) -> Bool[np.ndarray, "n"]:
    found, known = np.zeros(len(miniatures), bool), _signs(bytes.fromhex("".join(sketches)))
    for start, block in blocks(miniatures if sketches else []):
        agreement = _signs(bytes.fromhex("".join(sketches_of(list(block))))) @ known.T
        found[start : start + len(block)] = agreement.max(1) >= _BITS - 2 * _MAX_DIFFERING_BITS
    return found


def _signs(content: bytes) -> Float[np.ndarray, "n bits"]:
    return np.unpackbits(np.frombuffer(content, np.uint8)).reshape(-1, _BITS).astype(np.float32) * 2 - 1
