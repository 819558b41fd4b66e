"""Text-guided medical image segmentation in JAX and Flax. docs/python.md shows these names at work."""

import importlib
from typing import TYPE_CHECKING, Any

from medseg_jax import allocator
from medseg_jax.errors import UserError

if TYPE_CHECKING:
    from medseg_jax.config.roles import Role
    from medseg_jax.config.settings import ModelSettings
    from medseg_jax.data.batch import Batch
    from medseg_jax.evaluation.evaluate import evaluate
    from medseg_jax.evaluation.score import score
    from medseg_jax.inference.loading import create, load
    from medseg_jax.inference.segmenter import Segmenter
    from medseg_jax.metrics.results import Scores
    from medseg_jax.models.l3seg.encoders import register_encoder
    from medseg_jax.models.model import Model, Output
    from medseg_jax.models.registry import register_model
    from medseg_jax.runtime.cluster import join_job
    from medseg_jax.training.parts import register_augmentation, register_loss, register_optimizer
    from medseg_jax.training.train import train

# JAX takes seconds to import, which `medseg --help` should not wait for. So each name loads when it is used.
_MODULES = {
    "Batch": "data.batch",
    "Model": "models.model",
    "ModelSettings": "config.settings",
    "Output": "models.model",
    "Role": "config.roles",
    "Scores": "metrics.results",
    "Segmenter": "inference.segmenter",
    "create": "inference.loading",
    "evaluate": "evaluation.evaluate",
    "join_job": "runtime.cluster",
    "load": "inference.loading",
    "register_augmentation": "training.parts",
    "register_encoder": "models.l3seg.encoders",
    "register_loss": "training.parts",
    "register_model": "models.registry",
    "register_optimizer": "training.parts",
    "score": "evaluation.score",
    "train": "training.train",
}
__all__ = [
    "Batch",
    "Model",
    "ModelSettings",
    "Output",
    "Role",
    "Scores",
    "Segmenter",
    "UserError",
    "create",
    "evaluate",
    "join_job",
    "load",
    "register_augmentation",
    "register_encoder",
    "register_loss",
    "register_model",
    "register_optimizer",
    "score",
    "train",
]

allocator.share_one_heap()  # By the time of `load`, it could be too late.


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from medseg_jax.runtime.process import collecting_rarely

    with collecting_rarely():
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
