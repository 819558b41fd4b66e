"""The same steps on one device, on eight, and in two processes."""

import json

import numpy as np
import pytest

from benchmarks.collectives import collective_values
from tests.medseg_jax.cluster import jobs
from tests.medseg_jax.cluster.steps import RECIPES
from tests.support import relative_error

pytestmark = [pytest.mark.lengthy, pytest.mark.parametrize("recipe", RECIPES)]
JOBS = {
    "one": ({}, ["data"]),
    "eight": ({"devices": 8}, ["data", "full"]),
    "two processes": ({"processes": 2, "devices": 2}, ["data"]),
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("steps") for name in JOBS}
    for name, (size, shardings) in JOBS.items():
        jobs.finish(jobs.start(["-m", "tests.medseg_jax.cluster.steps", folders[name], *shardings], **size))
    return lambda job, recipe, sharding: json.loads((folders[job] / f"{recipe}-{sharding}.json").read_text())


@pytest.mark.parametrize(
    ("job", "sharding"), [("eight", "data"), ("eight", "full"), ("two processes", "data")]
)
def test_losses_and_gradients_agree_with_one_device(result, recipe, job, sharding):
    expected, actual = result("one", recipe, "data"), result(job, recipe, sharding)
    errors = [np.abs(np.divide(actual["losses"], expected["losses"]) - 1).max()]
    errors.append(relative_error(actual["gradients"], expected["gradients"]))
    print(f"losses {errors[0]:.1e}, gradients {errors[1]:.1e}")
    assert max(errors) < 1e-4


def test_full_sharding_divides_what_a_device_holds(result, recipe):
    assert result("eight", recipe, "full")["held"] < result("eight", recipe, "data")["held"] / 2


def test_data_parallel_steps_send_only_gradients_and_statistics(result, recipe):
    facts = result("eight", recipe, "data")
    sent = collective_values(facts["hlo"])
    print(sent, len(facts["gradients"]), facts["statistics"])
    assert set(sent) == {"all-reduce"}
    # Statistics travel forward and backward. A few more values are the loss's terms.
    assert (
        0.99 * len(facts["gradients"])
        < sent["all-reduce"]
        <= len(facts["gradients"]) + 3 * facts["statistics"] + 8
    )
