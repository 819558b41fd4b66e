"""Orbax checkpoints of all that a run needs to go on.

The leader writes them whole, and each process reads them by itself. That takes Orbax's classic interface:
a save in `v1` runs a collective on all the job's devices, which no background thread may do.
"""

import contextlib
import dataclasses
import errno
import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax._src import distributed

from medseg_jax.errors import UserError
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import say
from medseg_jax.storage.files import move_folder
from medseg_jax.training.run import FORMAT_VERSION
from medseg_jax.training.sharding import place
from medseg_jax.training.step import TrainState
from medseg_jax.training.trainer import ShardedStep, Trainer

LATEST_KEPT = 2
_PROGRESS_FILE = "data.json"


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
        self.stopped = self.is_out_of_patience(epoch, patience)
        return improved

    def is_out_of_patience(self, epoch: int, patience: int | None) -> bool:
        return patience is not None and epoch - self.best_epoch >= patience


class Checkpoints:
    """Keeps the best and the latest two. Each appears whole or not at all, before any other is deleted."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._policy = folder, _BestAndLatest()
        folder.mkdir(exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy,
            create=False,
            cleanup_tmp_directories=True,
            lightweight_initialize=True,
            enable_async_checkpointing=False,
            multiprocessing_options=_alone(),
        )
        progress = ocp.JsonCheckpointHandler(_PROGRESS_FILE, multiprocessing_options=_alone())
        handlers = {"state": _state_handler(), "progress": progress}
        self._manager = ocp.CheckpointManager(folder, item_handlers=handlers, options=options)

    def save(self, state: TrainState, stopping: EarlyStopping) -> None:
        """`state` is on the host."""
        self._policy.best_step = stopping.best_step
        progress = vars(stopping) | {"checksum": _checksum(state), "format_version": FORMAT_VERSION}
        parts = {"state": ocp.args.PyTreeSave(state._asdict()), "progress": ocp.args.JsonSave(progress)}
        with self._explained():
            self._manager.save(int(state.step), args=ocp.args.Composite(**parts), force=True)

    def close(self) -> None:
        self._manager.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types.
            if full := re.search("No space left on device|Disk quota exceeded", str(error)):
                raise OSError(errno.ENOSPC, full[0], str(self._folder)) from error
            raise UserError(
                f"A checkpoint could not be saved in {self._folder} ({str(error)[:200]}). The earlier ones "
                "are intact, and the same job resumes from them."
            ) from error


@dataclasses.dataclass
class _BestAndLatest:
    best_step: int = 0

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step == self.best_step or step in sorted(steps)[-LATEST_KEPT:] for step in steps]


def _alone() -> ocp.options.MultiprocessingOptions:
    # Orbax goes by the launcher's numbering, which on a TPU slice is not JAX's.
    process = distributed.global_state.process_id
    return ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})


def _state_handler() -> ocp.PyTreeCheckpointHandler:
    # Copying a snapshot once more, and compressing it by a twelfth, would take most of a save's time.
    arrays = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    return ocp.PyTreeCheckpointHandler(
        use_zarr3=True,
        use_compression=False,
        multiprocessing_options=_alone(),
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, arrays), (jax.Array, ocp.type_handlers.ArrayHandler())
        ),
    )


def restore(folder: epath.Path, trainer: Trainer) -> tuple[TrainState, EarlyStopping]:
    """The latest whole checkpoint, placed as the trainer's state is, or that state if there is none.

    Damaged later ones are moved aside. A collective: every process must call it.
    """
    damaged: dict[int, str] = {}
    for step in cluster.from_leader(lambda: sorted(ocp.utils.checkpoint_steps(folder), reverse=True)):
        problem = None
        try:
            state, stopping = _load(folder / str(step), trainer.sharded_step)
        except Exception as error:  # Orbax and TensorStore raise many types for damaged files.
            problem = str(error).partition("\n")[0][:120] or type(error).__name__
        problem = min(filter(None, cluster.gather(problem)), key=_is_timeout, default=None)
        if problem is None:
            cluster.from_leader(lambda: _set_aside(folder, damaged))
            return place(state, trainer.sharded_step.state_shardings), stopping
        if _is_timeout(problem):
            raise UserError(f"Reading {folder / str(step)} timed out ({problem}). Try again.")
        damaged[step] = problem
    if damaged:
        raise UserError(
            f"No checkpoint in {folder} can be read ({damaged[max(damaged)]}). Nothing was changed. Put back "
            "a copy, or start a new run from this one's best model with `init`."
        )
    return trainer.state, EarlyStopping()


def _load(checkpoint: epath.Path, step: ShardedStep) -> tuple[TrainState, EarlyStopping]:
    progress = _read_progress(checkpoint / "progress")
    # Each checkpoint has its own version, since a resumed run keeps earlier ones. The first was not packed.
    is_packed = progress.pop("format_version", 1) > 1
    shapes = (step.state_shapes if is_packed else step.plain_state_shapes())._asdict()
    on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
    arguments = ocp.args.PyTreeRestore(shapes, restore_args=on_host)
    with contextlib.closing(_state_handler()) as handler:
        state = TrainState(**handler.restore(checkpoint / "state", args=arguments))
    if _checksum(state) != progress.pop("checksum"):
        raise ValueError("its values do not match their checksum")
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state.params, state.batch_stats))):
        raise ValueError("its weights are not finite")
    return state if is_packed else step.pack_state(state), EarlyStopping(**progress)


def _read_progress(folder: epath.Path) -> dict[str, Any]:
    if (folder / _PROGRESS_FILE).exists():
        return json.loads((folder / _PROGRESS_FILE).read_bytes())
    # The first version stored a tree of scalars.
    with contextlib.closing(ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())) as handler:
        return handler.restore(folder)


def _is_timeout(problem: str) -> bool:
    return bool(re.search("timeout|timed out|deadline", problem, re.IGNORECASE))


def _set_aside(folder: epath.Path, damaged: Mapping[int, str]) -> None:
    for step, problem in damaged.items():
        target = folder.with_name("damaged-checkpoints") / f"{step}-{uuid.uuid4().hex[:6]}"
        move_folder(folder / str(step), target)
        say(f"The checkpoint of step {step} is damaged ({problem}). It is now in {target}.")


def _checksum(state: TrainState) -> int:
    """The sum of all words of up to 32 bits. TensorStore misses flipped bits in values."""
    words = (np.ravel(x).view(f"u{min(x.dtype.itemsize, 4)}") for x in jax.tree.leaves(state))
    return sum(int(each.sum(dtype=np.uint64)) for each in words)
