"""Text-guided medical image segmentation in JAX and Flax."""

from typing import TYPE_CHECKING, Any

from medseg_jax import allocator
from medseg_jax.errors import UserError

if TYPE_CHECKING:
    from medseg_jax.segmenter import Segmenter, load

__all__ = ["Segmenter", "UserError", "load"]

allocator.share_one_heap()  # By the time of `load`, it could be too late.


def __getattr__(name: str) -> Any:
    # JAX takes seconds to import, which `medseg --help` should not wait for.
    if name in __all__:
        from medseg_jax import segmenter

        return getattr(segmenter, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
