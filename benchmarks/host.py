"""Whether the host keeps up with a fast accelerator: a whole L³Seg run whose steps are waits of 15 ms.

All but the device's arithmetic is real: the files, the text features, the dispatch of a step with all its
arguments, the logs, and checkpoints and models of the full size.
"""

import contextlib
import itertools
import time
from unittest import mock

import jax
import numpy as np
from etils import epath
from PIL import Image

import medseg_jax
from benchmarks.commands import scratch, write_random_encoders
from medseg_jax.config.recipes import with_folders
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.inference.predictor import Predictor
from medseg_jax.models.registry import load_recipe
from medseg_jax.runtime.console import console
from medseg_jax.training import loop
from medseg_jax.training.checkpoints import Checkpoints
from medseg_jax.training.trainer import ShardedStep, Trainer

STEP_SECONDS, FORWARD_SECONDS = 0.015, 0.005
BUSI, BUSI_SIZE = {"train": 624, "val": 78}, (616, 502)


class Pending:
    """A result that its reader has to wait for."""

    def __init__(self, value, ready_at):
        self._value, self._ready_at = value, ready_at

    def __array__(self, dtype=None, copy=None):
        time.sleep(max(self._ready_at - time.perf_counter(), 0))
        return np.asarray(self._value, dtype)

    def __float__(self):
        return float(self.__array__())


class Device:
    """Takes its work in order, as an accelerator does. Time in which it has none is lost."""

    def __init__(self):
        self.free_at, self.busy = 0.0, 0.0

    def queue(self, seconds, value):
        self.free_at = max(self.free_at, time.perf_counter()) + seconds
        self.busy += seconds
        return Pending(value, self.free_at)


@contextlib.contextmanager
def simulated(device, on_step):
    """Steps and forward passes become waits for `device`, and every validation is the best so far."""
    step, summarise, scores = Trainer.step, loop.summarise, itertools.count()

    def compile_counting(sharded_step, batch):
        def count(state, frozen, batch, seed, finite):
            return state._replace(step=state.step + 1), {}, finite

        jitted = jax.jit(count, in_shardings=sharded_step.shardings, donate_argnums=0, keep_unused=True)
        shapes = (sharded_step.state_shapes, sharded_step.frozen_shapes, batch, np.int32(0), np.True_)
        return jitted.lower(*shapes).compile()

    def step_and_wait(trainer, batch):
        step(trainer, batch)
        on_step()
        return dict.fromkeys(("loss", "gradient_norm"), device.queue(STEP_SECONDS, 0.5))

    def launch(_, batches):
        shapes = [batch.image.shape[:3] for batch in batches]
        return [device.queue(FORWARD_SECONDS, np.broadcast_to(np.float32(1), shape)) for shape in shapes]

    with (
        mock.patch.object(ShardedStep, "compile", compile_counting),
        mock.patch.object(Trainer, "step", step_and_wait),
        mock.patch.object(Predictor, "launch", launch),
        mock.patch.object(loop, "summarise", lambda s: summarise(s) | {"dice_pooled": float(next(scores))}),
    ):
        yield


def time_run(title, recipe, out):
    device, starts, run_loop = Device(), [], loop.Loop._take_steps
    epoch_steps, epochs = -(-BUSI["train"] // recipe.train.batch_size), recipe.train.epochs - 1

    def note_start():
        starts.append((max(device.free_at, time.perf_counter()), device.busy))

    def run_loop_and_stop(*arguments):
        run_loop(*arguments)
        raise SystemExit  # The report that follows would need the real model.

    with (
        simulated(device, note_start),
        mock.patch.object(loop.Loop, "_take_steps", run_loop_and_stop),
        mock.patch.object(Checkpoints, "save", autospec=True, side_effect=Checkpoints.save) as save,
        contextlib.suppress(SystemExit),
    ):
        medseg_jax.train(recipe, None, out)
    # The first epoch compiles.
    end, (start, busy_before) = time.perf_counter(), starts[epoch_steps]
    whole, bare = (end - start) / epochs, (device.busy - busy_before) / epochs
    print(
        f"{title:<20}{whole:.3f} s an epoch, {bare:.3f} s bare: {whole / bare - 1:+.1%}. In {epochs} "
        f"epochs, with {save.call_count} checkpoints and {end - device.free_at:.2f} s after the last step.",
        flush=True,
    )


def keep_up(options):
    """BUSI's counts, and about its images' size. Every epoch asks for a checkpoint and a model."""
    console.quiet = True
    with scratch() as folder:
        settings = write_random_encoders(folder) | {"data.validation_fraction": 0}
        for title, splits, epochs in (("Without validation", ["train"], 100), ("With validation", BUSI, 50)):
            scans = folder / title / "scans"
            write_phantoms(epath.Path(scans), {split: BUSI[split] for split in splits})
            for path in scans.glob("*/val_*"):  # Only scoring depends on an image's own size.
                Image.open(path).resize(BUSI_SIZE, Image.Resampling.NEAREST).save(path)
            recipe = with_folders(load_recipe("l3seg", settings | {"train.epochs": 1 + epochs}), [str(scans)])
            time_run(title, recipe, folder / title / "run")
