"""The command on several devices and processes."""

import csv
import json
import os
import re
import signal
import time

import numpy as np
import pytest

from tests.medseg_jax.cluster import jobs
from tests.medseg_jax.runs import losses

pytestmark = [pytest.mark.cluster, pytest.mark.lengthy]


def interrupt(job, run, victim, number):
    """Signals one process as the job is about to take its first step."""
    before = set(run.glob("tensorboard/*"))
    jobs.wait_until(lambda: set(run.glob("tensorboard/*")) - before, job)
    time.sleep(0.5)
    job[victim].send_signal(number)


def test_a_run_moves_from_eight_devices_to_two_processes_and_outlives_their_ends(
    train_command, trained_run, tmp_path
):
    run = tmp_path / "run"
    command = ["-m", "medseg_jax", *train_command, "--out", run]
    job = jobs.start([*command, "--set=train.sharding=full"], devices=8)
    interrupt(job, run, 0, signal.SIGTERM)
    jobs.finish(job, 128 + signal.SIGTERM)

    for victim, number in ((1, signal.SIGTERM), (0, signal.SIGINT)):
        job = jobs.start(command, processes=2)
        interrupt(job, run, victim, number)
        leader, other = jobs.finish(job, None)
        assert f"Stopped and saved at step {len(losses(run))}." in leader, leader
        assert "Traceback" not in leader + other and {p.returncode for p in job} <= {130, 143}
        assert str(len(losses(run))) in os.listdir(run / "checkpoints")

    job = jobs.start(command, processes=2)
    before = len(losses(run))
    jobs.wait_until(lambda: len(jobs.history(run)) > before, job)
    job[1].kill()
    leader, _ = jobs.finish(job, None)
    # Either a collective fails at once, or JAX misses the heartbeat.
    assert job[0].returncode and re.search("lost its connection|tasks have crashed", leader), leader

    leader, other = jobs.finish(jobs.start([*command, "--set=train.sharding=full"], processes=2))
    assert "8 images" in leader and "Epoch" not in other and "images" not in other
    starts = json.loads((run / "run.json").read_text())["starts"]
    assert [(s["devices"], s["processes"]) for s in starts] == [("8 × cpu", 1), ("2 × cpu", 2)]
    # Adam magnifies rounding as the steps go on, but a wrong batch or a lost moment would be far off.
    np.testing.assert_allclose(losses(run), losses(trained_run), rtol=5e-3)


def test_processes_share_scoring_and_prediction_and_count_each_image_once(
    medseg, trained_run, phantoms, tmp_path
):
    def dice(folder):
        return [
            (row["name"], float(row["dice"])) for row in csv.DictReader((folder / "per_image.csv").open())
        ]

    # One image at a time on both sides, since another batch size rounds otherwise and can flip a pixel.
    evaluate = ["eval", trained_run, "--data", phantoms, "--set=train.micro_batch_size=1", "--out"]
    medseg(*evaluate, tmp_path / "one")
    jobs.finish(jobs.start(["-m", "medseg_jax", *evaluate, tmp_path / "two"], processes=2, devices=2))
    assert len(dice(tmp_path / "two")) == 11
    assert dice(tmp_path / "two") == dice(tmp_path / "one")

    images = sorted(phantoms.glob("images/test_*"))
    predict = ["predict", trained_run, *images, "--text", "the dark lesion", "--out", tmp_path / "masks"]
    leader, other = jobs.finish(jobs.start(["-m", "medseg_jax", *predict], processes=2, devices=2))
    assert "11 masks" in leader and "masks" not in other
    assert [p.name for p in sorted((tmp_path / "masks").glob("*.png"))] == [p.name for p in images]


def test_the_leaders_mistake_ends_every_process_with_a_message(train_command, tmp_path):
    (tmp_path / "notes.txt").write_text("")
    leader, other = jobs.finish(jobs.start(["-m", "medseg_jax", *train_command, "--out", tmp_path], 2), 1)
    assert "is not a run" in leader and "Process 0 of this job has stopped" in other
