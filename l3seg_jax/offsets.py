"""The relative positions of a window's tokens, for Swin's position bias."""

import numpy as np
from jaxtyping import Float, Int


def offset_index(window: int, table_window: int) -> Int[np.ndarray, "t t"]:
    """For each pair of a window's tokens, its row in a table of `(2 table_window − 1)²` offsets."""
    rows, columns = np.divmod(np.arange(window * window), window)
    reach = table_window - 1
    return (rows[:, None] - rows + reach) * (2 * reach + 1) + (columns[:, None] - columns + reach)


def log_spaced_offsets(window: int, pretrained_window: int) -> Float[np.ndarray, "offsets 2"]:
    """The input of Swin V2's position-bias network, in the order of `offset_index`."""
    steps = np.arange(1 - window, window) * 8 / max(pretrained_window - 1, 1)
    steps = np.sign(steps) * np.log2(1 + np.abs(steps)) / 3
    return np.stack(np.meshgrid(steps, steps, indexing="ij"), -1).reshape(-1, 2).astype(np.float32)
