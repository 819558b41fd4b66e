"""Hashes of content."""

import hashlib

import numpy as np


def fingerprint(*parts: object) -> str:
    """A hash of arrays and bytes by their content, and of anything else by its `repr`.

    Runs and models store its results, so it must not change.
    """
    digest = hashlib.sha256()
    for part in parts:
        content = part.tobytes() if isinstance(part, np.ndarray) else part
        digest.update(
            hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).digest()
        )
    return digest.hexdigest()[:32]
