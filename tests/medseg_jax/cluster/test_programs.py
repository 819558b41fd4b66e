"""A program that calls `medseg_jax.train`, as a job of two processes."""

import json
import re
import time

import numpy as np
import pytest

from tests.medseg_jax.cluster import jobs, one_layer
from tests.medseg_jax.runs import losses

PROGRAM = ["-m", one_layer.__name__]


def printed(label, output):
    return [float(value) for value in re.findall(rf"^{label} (\S+)$", output, re.M)]


@pytest.mark.slow
def test_two_processes_train_as_one_does(tmp_path):
    alone = one_layer.train(tmp_path / "one")
    outputs = jobs.finish(jobs.start([*PROGRAM, tmp_path / "two"], processes=2))
    assert json.loads((tmp_path / "two/run.json").read_text())["starts"][0]["processes"] == 2
    assert len(losses(tmp_path / "two")) == 12
    np.testing.assert_allclose(losses(tmp_path / "two"), losses(tmp_path / "one"), rtol=1e-5)
    for output in outputs:
        assert printed("Loss", output) == losses(tmp_path / "two")
        assert printed("Dice", output) == [pytest.approx(alone.validation["dice_mean"], abs=1e-3)]
    assert "Epoch" in outputs[0] and "Epoch" not in outputs[1]


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 1], ids=["leader", "other"])
def test_an_error_in_one_process_ends_both(tmp_path, failing):
    # Longer than the test waits, so that a missed heartbeat cannot be what ends the job.
    job = jobs.start([*PROGRAM, tmp_path, failing], processes=2, heartbeat_seconds=600)
    outputs = jobs.finish(job, None)
    assert all(process.returncode for process in job), outputs
    assert time.time() - printed("Failing at", outputs[failing])[0] < 30
    assert "ZeroDivisionError: in a callback" in outputs[failing]
    assert re.search(f"Process {failing} of this job has stopped|lost its connection", outputs[1 - failing])


def test_using_jax_before_joining_is_refused(tmp_path):
    program = f"import jax, sys, {one_layer.__name__} as own; jax.devices(); own.train(sys.argv[1])"
    for output in jobs.finish(jobs.start(["-c", program, tmp_path / "run"], processes=2), 1):
        assert re.search(r"UserError: .*already used JAX.*medseg_jax\.join_job\(\)", output), output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_program_that_joins_first_may_use_jax(tmp_path):
    program = (
        f"import jax, sys, medseg_jax, {one_layer.__name__} as own; medseg_jax.join_job();"
        "print('Devices', jax.device_count()); own.train(sys.argv[1])"
    )
    outputs = jobs.finish(jobs.start(["-c", program, tmp_path], processes=2))
    assert [printed("Devices", output) for output in outputs] == [[2], [2]] and len(losses(tmp_path)) == 12
