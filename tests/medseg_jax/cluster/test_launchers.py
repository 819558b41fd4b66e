"""The manual's commands, under real Slurm and Open MPI."""

import os
import re
import signal

import pytest
from etils import epath

from medseg_jax.training.recorder import STEPS_IN_FLIGHT
from tests.medseg_jax.cluster import jobs
from tests.medseg_jax.cluster.manual import (
    TINY,
    Site,
    example,
    mpirun_commands,
    new_bucket_folder,
    slurm_script,
    with_open_mpi,
)
from tests.medseg_jax.runs import assert_same_run

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def pair_run(tmp_path_factory, phantoms):
    """The tiny run, by two processes that nothing interrupts."""
    site = Site(tmp_path_factory.mktemp("pair"), phantoms)
    site.run(example("By hand", {"l3seg-tiny": TINY, "runs/demo/phantoms": "scans"}) + "wait $!")
    return site.folder / "runs/pair"


def test_a_slurm_job_outlives_its_time_limit_and_a_preemption(site, pair_run):
    job = site.submit(slurm_script(TINY, site.folder), PAUSE_AT="2 6")
    site.wait_until(lambda: site.paused(0), job)
    site.run(f"scontrol update job {job} TimeLimit=5:00")  # So that Slurm itself sends the warning.
    site.wait_until(lambda: "Stopped and saved" in site.output(job), job)
    site.run(f"scontrol update job {job} TimeLimit=12:00:00")
    site.wait_until(lambda: site.paused(1), job)
    site.preempt()

    assert site.ending(job) == ("COMPLETED", 2), site.output(job)
    saved = re.findall(r"Stopped and saved at step (\d+)", site.output(job))
    assert len(saved) == 2 and re.findall(r"Resuming after step (\d+)", site.output(job)) == saved
    assert_same_run(site.folder / "runs/mine", pair_run)


@pytest.mark.lengthy
def test_a_cancelled_slurm_job_saves_and_stays_cancelled(site):
    job = site.submit(slurm_script(TINY, site.folder), PAUSE_AT="3")
    site.wait_until(site.paused, job)
    site.run(f"scancel {job}")
    assert site.ending(job) == ("CANCELLED", 0)
    assert os.listdir(site.folder / "runs/mine/checkpoints"), site.output(job)


def test_a_slurm_job_that_fails_is_not_requeued(site):
    (site.folder / "runs/mine/notes").mkdir(parents=True)
    job = site.submit(slurm_script(TINY, site.folder))
    assert site.ending(job) == ("FAILED", 0) and "is not a run" in site.output(job)


def test_a_run_in_a_bucket_is_killed_under_open_mpi_5_and_finished_under_4(site, pair_run):
    scratch = new_bucket_folder()
    commands = mpirun_commands(f"{TINY} --set checkpoint.every_steps=4", scratch)
    run = epath.Path(scratch, "runs/mine")
    job = [site.start(commands, PAUSE_AT=str(4 + STEPS_IN_FLIGHT), **with_open_mpi(5))]
    saved = run / "checkpoints/4/commit_success.txt"
    jobs.wait_until(lambda: site.paused() and saved.exists(), job)
    os.kill(site.paused(), signal.SIGKILL)
    jobs.finish(job, 128 + signal.SIGKILL)

    assert "Resuming after step 4" in site.run(commands, **with_open_mpi(4))
    assert_same_run(run, pair_run)
