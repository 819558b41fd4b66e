"""Which process gets which GPU. The launchers are real, and NVIDIA's driver is not."""

import subprocess
import sys
from pathlib import Path

import pytest

from medseg_jax import UserError
from medseg_jax.runtime.gpus import divide
from tests.medseg_jax.cluster.manual import Site


@pytest.mark.parametrize(
    ("seen", "shares"),
    [
        ("abcd efgh", "abcd efgh"),
        ("abcd abcd", "ab cd"),
        ("abcd efgh abcd efgh", "ab ef cd gh"),
        ("a b", "a b"),
        ("ab ba", "a b"),
        ("abcd ef", "ab ef"),
    ],
)
def test_processes_that_see_the_same_gpus_divide_them(seen, shares):
    assert divide(seen.split()) == shares.split()


@pytest.mark.parametrize(
    ("seen", "message"),
    [(["ab", "bc"], "partly the same"), (["a", "a"], "process 0, 1"), (["a", ""], "process 1")],
)
def test_gpus_that_cannot_be_divided(seen, message):
    with pytest.raises(UserError, match=message):
        divide(seen)


@pytest.fixture
def launch(tmp_path):
    driver = tmp_path / "driver.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", driver, Path(__file__).with_name("fake_driver.c")], check=True
    )
    program = f"{sys.executable} -m tests.medseg_jax.cluster.joining {driver}"
    return lambda launcher, status=0: Site(tmp_path, tmp_path).run(f"{launcher} {program}", status)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("launcher", "shares"),
    [
        ("srun --nodes=2 --ntasks-per-node=1 --gpus-per-node=4", "node1:0,1,2,3 node2:0,1,2,3"),
        ("srun --nodes=1 --ntasks=2 --gpus-per-node=4", "node1:0,1 node1:2,3"),
        ("srun --nodes=1 --ntasks=2 --gpus-per-task=2", "node1:0,1 node1:2,3"),
        ("mpirun -n 2", "node1:0,1 node1:2,3"),
        (
            "mpirun -n 2 sh -c 'SLURMD_NODENAME=node$((OMPI_COMM_WORLD_RANK + 1)) exec \"$@\"' -",
            "node1:0,1,2,3 node2:0,1,2,3",
        ),
    ],
    ids=["task per node", "two tasks on four", "bound by Slurm", "two ranks on four", "rank per node"],
)
def test_no_gpu_is_left_idle(launch, launcher, shares):
    output = launch(launcher)
    assert f"GPUs {shares}\n" in output and "Only" not in output


@pytest.mark.cluster
def test_a_gpu_that_must_stay_idle_is_mentioned(launch):
    output = launch("srun --nodes=1 --ntasks=2 --gpus-per-node=3")
    assert "GPUs node1:0 node1:1\n" in output and output.count("Only 2 of this job's 3 GPUs") == 1


@pytest.mark.cluster
def test_one_process_with_a_wrong_gpu_ends_all_with_a_message(launch):
    output = launch("srun --ntasks=2 sh -c 'JAX_LOCAL_DEVICE_IDS=$((7 * SLURM_PROCID)) exec \"$@\"' -", 1)
    assert "There is no GPU 7 among 4" in output and "Process 1 of this job has stopped" in output
