"""Orbax checkpoints of all that a run needs to go on."""

import dataclasses

import jax
from etils import epath
from orbax.checkpoint import v1 as ocp

from medseg_jax.errors import UserError
from medseg_jax.training.step import TrainState


@dataclasses.dataclass
class EarlyStopping:
    best_score: float = -1.0
    best_epoch: int = 0
    stopped: bool = False

    def update(self, epoch: int, score: float, patience: int | None) -> bool:
        """Whether `score` is the best so far."""
        improved = score > self.best_score
        if improved:
            self.best_score, self.best_epoch = score, epoch
        self.stopped = patience is not None and epoch - self.best_epoch >= patience
        return improved


class Checkpoints:
    """Keeps the latest two. Saves run in the background and appear whole or not at all."""

    def __init__(self, folder: epath.Path) -> None:
        policy = ocp.training.preservation_policies.LatestN(2)
        self._checkpointer = ocp.training.Checkpointer(
            folder, preservation_policy=policy, cleanup_tmp_directories=True
        )

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpointer.wait()
        self._checkpointer.close()

    def save(self, step: int, state: TrainState, stopping: EarlyStopping) -> None:
        parts = {"state": state._asdict(), "early_stopping": dataclasses.asdict(stopping)}
        self._checkpointer.save_checkpointables_async(step, parts, force=True)

    def restore(self, fresh: TrainState) -> tuple[TrainState, EarlyStopping]:
        """The latest checkpoint, placed as `fresh` is, or `fresh` itself if there is none."""
        if (latest := self._checkpointer.latest) is None:
            return fresh, EarlyStopping()
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), fresh)
        wanted = {"state": shapes._asdict(), "early_stopping": dataclasses.asdict(EarlyStopping())}
        try:
            parts = self._checkpointer.load_checkpointables(latest.step, wanted)
        except Exception as error:  # Orbax and TensorStore raise many types for damaged files.
            raise UserError(
                f"The checkpoint {self._checkpointer.directory / str(latest.step)} cannot be read "
                f"({str(error)[:200]}). Move it out of the run to resume from the one before."
            ) from error
        return TrainState(**parts["state"]), EarlyStopping(**parts["early_stopping"])
