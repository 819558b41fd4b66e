"""What a process makes of the variables that launchers and users set."""

import os
import subprocess
import sys

import pytest

from medseg_jax import UserError
from medseg_jax.runtime.launchers import launched_job

# As Open MPI 5 sets them, for eight ranks on two hosts.
RANK = {
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "0",
    "PMIX_NAMESPACE": "prterun-gpu-1-4711@1",
    "PMIX_HOSTNAME": "gpu-1.example",
}


def job_with(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", variables)
    return launched_job()


def test_ranks_on_several_hosts_meet_at_the_launchers_host(monkeypatch):
    first = job_with(monkeypatch, RANK)
    last = job_with(monkeypatch, RANK | {"OMPI_COMM_WORLD_RANK": "7", "PMIX_HOSTNAME": "gpu-2"})
    assert first["coordinator_address"].startswith("gpu-1:") and last == first | {"process_id": 7}
    other = job_with(monkeypatch, RANK | {"PMIX_NAMESPACE": "prterun-gpu-1-4712@1"})
    assert other["coordinator_address"] != first["coordinator_address"]


def test_a_launcher_away_from_rank_0_needs_an_address(monkeypatch):
    away = RANK | {"PMIX_NAMESPACE": "prterun-login-4711@1"}
    with pytest.raises(UserError, match="-x JAX_COORDINATOR_ADDRESS"):
        job_with(monkeypatch, away)
    with pytest.raises(UserError, match="HOST:PORT"):
        job_with(monkeypatch, away | {"JAX_COORDINATOR_ADDRESS": "gpu-1"})
    assert (
        job_with(monkeypatch, away | {"JAX_COORDINATOR_ADDRESS": "gpu-1:9"})["coordinator_address"]
        == "gpu-1:9"
    )


def test_mpirun_in_a_slurm_allocation_goes_by_its_ranks(monkeypatch):
    daemons = {"SLURM_STEP_NUM_TASKS": "2"}
    assert job_with(monkeypatch, RANK | daemons)["num_processes"] == 8
    assert job_with(monkeypatch, RANK | daemons | {"OMPI_COMM_WORLD_SIZE": "1"}) is None


@pytest.mark.parametrize(
    ("variable", "folder", "given"),
    [
        ("JAX_COMPILATION_CACHE_DIR", "/compiled", True),
        ("JAX_COMPILATION_CACHE_DIR", "gs://bucket/compiled", False),
        ("MEDSEG_CACHE", "gs://bucket/cache", True),
    ],
)
def test_xla_is_given_no_bucket_for_its_autotuning(variable, folder, given, monkeypatch):
    program = (
        "from medseg_jax.runtime import process; process.configure(); from jax._src import compiler;"
        "print(compiler.get_compile_options(1, 1).SerializeAsString())"
    )
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv(variable, folder)
    options = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "bucket/" not in options and ("/compiled/xla_gpu" in options) == given
