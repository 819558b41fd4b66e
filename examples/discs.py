"""Drawn scans for the other examples. Any folder, table or list of records can take their place."""

import numpy as np


def draw_discs(count):
    """Noisy scans of one bright disc each."""
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:32, :32]
    for y, x, radius in rng.uniform((8, 8, 4), (24, 24, 8), (count, 3)):
        mask = np.hypot(rows - y, columns - x) < radius
        image = rng.normal(80 + 80 * mask, 20).clip(0, 255).astype(np.uint8)
        yield {"image": image, "mask": mask, "text": "the disc"}
