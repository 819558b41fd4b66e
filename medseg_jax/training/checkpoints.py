"""Orbax checkpoints of all that a run needs to go on."""

import contextlib
import dataclasses
import errno
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp
from orbax.checkpoint.utils import checkpoint_steps

from medseg_jax import cluster
from medseg_jax.console import say
from medseg_jax.errors import UserError
from medseg_jax.training.run import FORMAT_VERSION
from medseg_jax.training.step import TrainState
from medseg_jax.training.trainer import ShardedStep, Trainer


@dataclasses.dataclass
class EarlyStopping:
    best_score: float = -1.0
    best_epoch: int = 0
    best_step: int = 0
    stopped: bool = False

    def update(self, epoch: int, step: int, score: float, patience: int | None) -> bool:
        """Whether `score` is the best so far."""
        improved = score > self.best_score
        if improved:
            self.best_score, self.best_epoch, self.best_step = score, epoch, step
        self.stopped = patience is not None and epoch - self.best_epoch >= patience
        return improved


class Checkpoints:
    """Keeps the best and the latest two. Saves run in the background and appear whole or not at all."""

    def __init__(self, folder: epath.Path, saved_step: int, best_step: int) -> None:
        self._folder, self._saved_step, self._best = folder, saved_step, _Best(best_step)
        policies = ocp.training.preservation_policies
        policy = policies.AnyPreservationPolicy([policies.LatestN(2), self._best])
        self._checkpointer = ocp.training.Checkpointer(
            folder, preservation_policy=policy, cleanup_tmp_directories=True, lightweight_initialize=True
        )

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # After another failure, the other processes may never come to finish the save.
        if failure is None or not cluster.is_shared():
            with self._explained():
                self._checkpointer.wait()
                self._checkpointer.close()

    def save(self, step: int, state: TrainState, stopping: EarlyStopping) -> None:
        if step == self._saved_step:
            return
        progress = dataclasses.asdict(stopping) | {
            "checksum": _checksum(state),
            "format_version": FORMAT_VERSION,
        }
        with self._explained():
            # The former best goes only once the new one is whole.
            self._checkpointer.wait()
            self._saved_step, self._best.step = step, stopping.best_step
            parts = {"state": state._asdict(), "progress": progress}
            self._checkpointer.save_checkpointables_async(step, parts, force=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types.
            if full := re.search("No space left on device|Disk quota exceeded", str(error)):
                raise OSError(errno.ENOSPC, full[0], str(self._folder)) from error
            raise UserError(
                f"A checkpoint could not be saved in {self._folder} ({str(error)[:200]}). The earlier ones "
                "are intact, and the same command resumes from them."
            ) from error


@dataclasses.dataclass
class _Best:
    step: int

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step == self.step for checkpoint in checkpoints]


def restore(folder: epath.Path, trainer: Trainer) -> tuple[TrainState, EarlyStopping]:
    """The latest whole checkpoint, placed as the trainer's state is, or that state if there is none.

    Damaged later ones are moved aside.
    """
    damaged: dict[int, str] = {}
    for step in cluster.from_leader(lambda: sorted(checkpoint_steps(folder), reverse=True)):
        problem = None
        try:
            state, stopping, checksum = _load(folder / str(step), trainer.sharded_step)
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types for damaged files.
            problem = str(error).partition("\n")[0][:120] or type(error).__name__
        # When one process fails, the others time out waiting for it.
        problem = min(filter(None, cluster.gather(problem)), key=_is_timeout, default=None)
        if problem and _is_timeout(problem):
            raise UserError(f"Reading {folder / str(step)} timed out ({problem}). Run the command again.")
        if problem is None and _checksum(state) == checksum:
            cluster.from_leader(lambda: _set_aside(folder, damaged))
            return state, stopping
        damaged[step] = problem or "its values do not match their checksum"
    if damaged:
        raise UserError(
            f"No checkpoint in {folder} can be read ({damaged[max(damaged)]}). Nothing was changed. Put back "
            "a copy, or start a new run from this one's best model with --init."
        )
    return trainer.state, EarlyStopping()


def _load(checkpoint: epath.Path, step: ShardedStep) -> tuple[TrainState, EarlyStopping, int]:
    def load_state(shapes: TrainState, shardings: TrainState) -> TrainState:
        placed = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings)
        return TrainState(**ocp.load_checkpointables(checkpoint, {"state": placed._asdict()})["state"])

    progress = ocp.load_checkpointables(checkpoint, {"progress": None})["progress"]
    # Each checkpoint has its own version, since a resumed run keeps earlier ones. The first was not packed.
    if progress.pop("format_version", 1) == 1:
        shapes = step.plain_state_shapes()
        state = step.pack_state(
            jax.device_get(load_state(shapes, jax.tree.map(lambda _: step.whole, shapes)))
        )
    else:
        state = load_state(step.state_shapes, step.state_shardings)
    checksum = progress.pop("checksum")
    return state, EarlyStopping(**progress), checksum


def _is_timeout(problem: str) -> bool:
    return bool(re.search("timeout|timed out|deadline", problem, re.IGNORECASE))


def _set_aside(folder: epath.Path, damaged: Mapping[int, str]) -> None:
    for step, problem in damaged.items():
        target = folder.with_name("damaged-checkpoints") / f"{step}-{uuid.uuid4().hex[:6]}"
        target.parent.mkdir(exist_ok=True)
        (folder / str(step)).rename(target)
        say(f"The checkpoint of step {step} is damaged ({problem}). It is now in {target}.")


def _checksum(state: TrainState) -> int:
    """The sum of all 32-bit words, however they are sharded. TensorStore misses flipped bits in values."""
    shards = [s for leaf in jax.tree.leaves(state) for s in leaf.addressable_shards if s.replica_id == 0]
    arrays = jax.device_get([shard.data for shard in shards])
    return sum(cluster.gather(sum(int(x.reshape(-1).view(np.uint32).sum(dtype=np.uint64)) for x in arrays)))
