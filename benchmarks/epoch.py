"""An epoch from files against bare steps. They take turns within one run, so that drift hits both alike."""

import statistics
import time
from unittest import mock

from etils import epath

import medseg_jax
from benchmarks import l3seg, models
from benchmarks.commands import scratch, write_random_encoders
from benchmarks.race import MESH, ON_CPU
from benchmarks.timing import print_table, timed
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.training.loop import Loop
from medseg_jax.training.recorder import StepRecorder


def compare(options, turns=13, steps=6 if ON_CPU else 60):
    """On a CPU the epoch has BUSI's 624 training images. It ends with a saved model and a checkpoint."""
    contest = l3seg.Contest(None, 224)
    trainer = models.trainer(contest.model, contest.recipe, MESH)
    batch = contest.batch()
    float(trainer.step(batch)["loss"])
    files, bare, resumed = [], [], [time.perf_counter()]
    record, run_loop = StepRecorder.record, Loop._take_steps

    def record_and_take_a_turn(recorder, step, metrics):
        record(recorder, step, metrics)
        if step % steps == 0:
            recorder.wait(step)
            files.append(time.perf_counter() - resumed[-1])
            bare.append(timed(lambda: float([trainer.step(batch) for _ in range(steps)][-1]["loss"]))[0])
            resumed.append(time.perf_counter())

    def run_loop_and_report(*arguments):
        ending = run_loop(*arguments)
        saving = time.perf_counter() - resumed[-1]
        # The first turn compiles, so the others' mean stands in for it.
        print_table({f"{steps} bare steps": bare[1:], "The same from files": files[1:]}, {})
        epoch, alone = turns * statistics.fmean(files[1:]) + saving, turns * statistics.fmean(bare[1:])
        print(f"An epoch takes {epoch:.1f} s, of which {saving:.1f} s saving: {epoch / alone - 1:+.1%}.")
        return ending

    with (
        scratch() as folder,
        mock.patch.object(StepRecorder, "record", record_and_take_a_turn),
        mock.patch.object(Loop, "_take_steps", run_loop_and_report),
    ):
        size = contest.recipe.train.batch_size
        write_phantoms(epath.Path(folder / "scans"), {"train": turns * steps * size})
        settings = {"train.batch_size": size, "train.epochs": 1, "data.validation_fraction": 0}
        medseg_jax.train("l3seg", folder / "scans", folder / "run", settings | write_random_encoders(folder))
