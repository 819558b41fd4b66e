"""What the shapes in a file tell of its architecture."""

import dataclasses
import itertools

from conversion.errors import ConversionError
from conversion.name_table import NameTable
from conversion.tensor_files import Tensors

_USUAL_HEAD_WIDTH = 64


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A setting that shapes cannot tell. A wrong guess would run and give wrong features, so none is made."""

    hint: str


def unknown_heads(width: int) -> Unknown:
    return Unknown(f"usually {max(width // _USUAL_HEAD_WIDTH, 1)} at this width")


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A file's tensors by their Flax paths, so that one reading serves every layout. Axes are PyTorch's."""

    tensors: Tensors
    names: NameTable
    prefix: str = ""

    def under(self, module: str) -> "Shapes":
        return dataclasses.replace(self, prefix=f"{self.prefix}{module}/")

    def has(self, path: str) -> bool:
        return self.names.torch_name(self.prefix + path) in self.tensors

    def of(self, path: str, ndim: int | None = None) -> tuple[int, ...]:
        name = self.names.torch_name(self.prefix + path)
        if name not in self.tensors:
            raise ConversionError(f"is missing the tensor {name}.")
        shape = self.tensors[name].shape
        if 0 in shape or ndim not in (None, len(shape)):
            raise ConversionError(f"has a misshapen tensor: {name} is {shape}.")
        return shape

    def count(self, path: str) -> int:
        """How many layers there are, given a path with `{}` for their index. There must be one."""
        self.of(path.format(0))
        return next(index for index in itertools.count() if not self.has(path.format(index)))
