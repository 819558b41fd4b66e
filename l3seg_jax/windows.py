"""The geometry of shifted windows."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Windows:
    """A map of `height` × `width` tokens, padded right and below, rolled by `shift` and cut into squares."""

    height: int
    width: int
    size: int
    shift: int

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.height // self.size), -(-self.width // self.size)

    def split(self, x: Float[Array, "b h w c"], padding: Float[Array, "c"]) -> Float[Array, "b windows t c"]:
        """Cut a map into windows, with the token `padding` wherever it falls short."""
        (rows, columns), size = self.grid, self.size
        margins = ((0, rows * size - self.height), (0, columns * size - self.width))
        inside = np.pad(np.ones((self.height, self.width), bool), margins)
        if not inside.all():
            x = jnp.where(inside[..., None], jnp.pad(x, ((0, 0), *margins, (0, 0))), padding)
        if self.shift:
            x = jnp.roll(x, (-self.shift, -self.shift), (1, 2))
        x = x.reshape(len(x), rows, size, columns, size, -1).swapaxes(2, 3)
        return x.reshape(len(x), rows * columns, size * size, -1)

    def join(self, x: Float[Array, "b windows t c"]) -> Float[Array, "b h w c"]:
        (rows, columns), size = self.grid, self.size
        x = x.reshape(len(x), rows, columns, size, size, -1).swapaxes(2, 3)
        x = x.reshape(len(x), rows * size, columns * size, -1)
        if self.shift:
            x = jnp.roll(x, (self.shift, self.shift), (1, 2))
        return x[:, : self.height, : self.width]

    def regions(self) -> Int[np.ndarray, "windows t"]:
        """Labels that differ between tokens which only the roll brought into one window."""
        (rows, columns), size = self.grid, self.size
        wrapped_rows = np.arange(rows * size) >= rows * size - self.shift
        wrapped_columns = np.arange(columns * size) >= columns * size - self.shift
        labels = 2 * wrapped_rows[:, None] + wrapped_columns
        return labels.reshape(rows, size, columns, size).swapaxes(1, 2).reshape(rows * columns, -1)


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
