"""One layer's work at a model's own sizes, which a kernel can be tried on or compiled for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from medseg_nn import L3Dense, attention
from medseg_nn.attention import FEWEST_KEYS, GridBias
from medseg_nn.kernels import Backend
from medseg_nn.window_attention import attend_in_windows
from medseg_nn.windows import Windows

_MOST_PIXELS = 2**21


class Operand(NamedTuple):
    """Normally distributed about `mean`. Its gradient is taken if it `varies`."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    deviation: float = 1.0
    mean: float = 0.0
    varies: bool = True


class KernelCase(Protocol):
    """Its `repr` keys what is remembered of a trial."""

    @property
    def backends(self) -> Sequence[Backend]:
        """Those with a kernel for it."""

    def operands(self, dtype: DTypeLike) -> dict[str, Operand]: ...

    def __call__(self, backend: Backend, /, **operands: Any) -> jax.Array: ...


# By the name of the operation, as a model's `backend` field has it.
KernelCases = Mapping[str, Sequence[KernelCase]]


def images_to_try(images: int, side: int) -> int:
    """A device's batch, up to what fills a card. More would only cost memory, which inference may lack."""
    return max(min(images, _MOST_PIXELS // side**2), 1)


@dataclasses.dataclass(frozen=True)
class L3Case:
    tokens: int
    inputs: int
    outputs: int
    rank: int

    @property
    def backends(self) -> Sequence[Backend]:
        return ["triton"]

    def operands(self, dtype: DTypeLike) -> dict[str, Operand]:
        down = Operand((self.inputs, self.rank), jnp.float32, self.inputs**-0.5)
        up = Operand((self.rank, self.outputs), jnp.float32, self.rank**-0.5)
        return {
            "x": Operand((self.tokens, self.inputs), dtype),
            "kernel": Operand((self.inputs, self.outputs), dtype, down.deviation, varies=False),
            "bias": Operand((self.outputs,), jnp.float32, varies=False),
        } | {"a_gamma": down, "b_gamma": up, "a_beta": down, "b_beta": up}

    def __call__(self, backend: Backend, /, **operands: Any) -> jax.Array:
        x, base = operands.pop("x"), {name: operands.pop(name) for name in ("kernel", "bias")}
        layer = L3Dense(self.outputs, self.rank, dtype=x.dtype, backend=backend)
        return jnp.asarray(layer.apply({"params": base | {"l3": operands}}, x))


@dataclasses.dataclass(frozen=True)
class ShiftedWindowsCase:
    images: int
    windows: Windows
    heads: int
    channels: int
    cosine: bool
    trains: bool

    @property
    def backends(self) -> Sequence[Backend]:
        return ["triton"]

    def operands(self, dtype: DTypeLike) -> dict[str, Operand]:
        windows, tokens = self.windows, self.windows.size**2
        one_map = Operand((self.images, windows.height, windows.width, self.channels), dtype)
        temperature = Operand((self.heads, 1, 1), jnp.float32, 0.5, mean=5, varies=self.trains)
        return dict.fromkeys(("query", "key", "value"), one_map) | {
            "paddings": Operand((3, self.channels), jnp.float32, varies=self.trains),
            "bias": Operand((self.heads, tokens, tokens), jnp.float32, varies=self.trains),
            **({"temperature": temperature} if self.cosine else {}),
        }

    def __call__(self, backend: Backend, /, **operands: Any) -> jax.Array:
        maps = operands["query"], operands["key"], operands["value"]
        parameters = tuple(operands["paddings"].astype(maps[0].dtype)), operands["bias"]
        return attend_in_windows(
            maps,
            *parameters,
            operands.get("temperature"),
            windows=self.windows,
            penalty=-100,
            backend=backend,
        )


@dataclasses.dataclass(frozen=True)
class GridAttentionCase:
    """Among the tokens of square grids."""

    grids: int
    side: int
    heads: int
    head_width: int
    biased: bool

    @property
    def backends(self) -> Sequence[Backend]:
        return [backend for backend, fewest in FEWEST_KEYS.items() if self.side**2 >= fewest]

    def operands(self, dtype: DTypeLike) -> dict[str, Operand]:
        tokens = (self.grids, self.heads, self.side**2)
        heads = dict.fromkeys(("query", "key", "value"), Operand((*tokens, self.head_width), dtype))
        return heads | dict.fromkeys(
            GridBias._fields * self.biased, Operand((*tokens, self.side), jnp.float32)
        )

    def __call__(self, backend: Backend, /, **operands: Any) -> jax.Array:
        heads = [operands.pop(name) for name in ("query", "key", "value")]
        return attention(*heads, bias=GridBias(**operands) if self.biased else None, backend=backend)
