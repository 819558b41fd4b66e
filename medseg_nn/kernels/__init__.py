"""Faster forms of some layers, for one kind of device each. A layer takes one only if its back end names it.

A kernel that cannot take a shape raises NotImplementedError, and the layer's plain definition runs instead.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Literal

Backend = Literal["portable", "triton", "cudnn", "splash"]
# One for a whole model, or one for each of its operations, by name.
Backends = Backend | Mapping[str, Backend]


def backend_for(operation: str, backends: Backends) -> Backend:
    return backends if isinstance(backends, str) else backends.get(operation, "portable")


class KernelRefused(RuntimeWarning):
    """A layer runs in its plain form, though its back end names a kernel."""


@contextlib.contextmanager
def unless_refused(layer: str, backend: Backend) -> Iterator[None]:
    """Leaves the block, with a warning, if its kernel refuses."""
    try:
        yield
    except NotImplementedError as refusal:
        warnings.warn(f"{refusal} So this {layer} runs without {backend}.", KernelRefused, stacklevel=1)
