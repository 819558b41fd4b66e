"""What two real processes tell each other."""

import json

import pytest

from tests.medseg_jax.cluster import jobs

pytestmark = pytest.mark.cluster

_PROGRAM = """
import json
import jax
from medseg_jax.runtime import cluster

cluster.join_job()
index = jax.process_index()
# Neither finishes its work until both have begun it.
answers = [cluster.first_answer("race", lambda: cluster.gather(index)[index])]
if index == 1:
    cluster.first_answer("alone", lambda: "early")
cluster.gather(None)
answers.append(cluster.first_answer("alone", lambda: 1 / 0))
print("Answers:", json.dumps(answers))
"""


def test_both_take_the_first_answer_when_their_work_differs():
    outputs = jobs.finish(jobs.start(["-c", _PROGRAM], processes=2))
    first, second = (json.loads(output.partition("Answers:")[2].splitlines()[0]) for output in outputs)
    assert first == second and first in ([0, "early"], [1, "early"])
