"""The geometry of attention windows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from medseg_nn.products import fence_on_gpu


@dataclasses.dataclass(frozen=True)
class Windows:
    """A map of `height` × `width` tokens, padded right and below, rolled by `shift` and cut into squares."""

    height: int
    width: int
    size: int
    shift: int = 0

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.height // self.size), -(-self.width // self.size)

    @functools.partial(jax.jit, static_argnums=0)
    def split(self, x: Float[Array, "b h w c"], padding: Float[Array, "c"]) -> Float[Array, "b windows t c"]:
        """Cut a map into windows, with the token `padding` wherever it falls short."""
        (rows, columns), size = self.grid, self.size
        margins = ((0, rows * size - self.height), (0, columns * size - self.width))
        # XLA would fuse the heads' transposition into a projection, and find no tiling for a side such as 7.
        x = fence_on_gpu(x)
        inside = np.pad(np.ones((self.height, self.width), bool), margins)
        if not inside.all():
            x = jnp.where(inside[..., None], jnp.pad(x, ((0, 0), *margins, (0, 0))), padding)
        if self.shift:
            x = jnp.roll(x, (-self.shift, -self.shift), (1, 2))
        x = x.reshape(len(x), rows, size, columns, size, -1).swapaxes(2, 3)
        return x.reshape(len(x), rows * columns, size * size, -1)

    @functools.partial(jax.jit, static_argnums=0)
    def join(self, x: Float[Array, "b windows t c"]) -> Float[Array, "b h w c"]:
        (rows, columns), size = self.grid, self.size
        x = x.reshape(len(x), rows, columns, size, size, -1).swapaxes(2, 3)
        x = x.reshape(len(x), rows * size, columns * size, -1)
        if self.shift:
            x = jnp.roll(x, (self.shift, self.shift), (1, 2))
        return fence_on_gpu(x[:, : self.height, : self.width])

    def regions(self) -> Int[np.ndarray, "windows t"]:
        """Labels that differ between tokens which only the roll brought into one window."""
        (rows, columns), size = self.grid, self.size
        wrapped_rows = np.arange(rows * size) >= rows * size - self.shift
        wrapped_columns = np.arange(columns * size) >= columns * size - self.shift
        labels = 2 * wrapped_rows[:, None] + wrapped_columns
        return labels.reshape(rows, size, columns, size).swapaxes(1, 2).reshape(rows * columns, -1)
