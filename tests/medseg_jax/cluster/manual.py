"""The manual's launch commands, and a place to run them."""

import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

ROOT = Path(__file__).parents[3]
TINY = "l3seg-tiny --set train.epochs=3 --set train.batch_size=8"
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
_MEDSEG = f"""#!/bin/sh
[ "$PAUSE_AT" ] && exec {sys.executable} -m tests.medseg_jax.cluster.pausing "$@"
exec {sys.executable} -m medseg_jax "$@"
"""


def example(heading, changes):
    """The commands under a heading of docs/cluster.md, with each of `changes` made."""
    section = (ROOT / "docs/cluster.md").read_text("utf-8").partition(f"### {heading}\n")[2]
    text = re.search(r"```sh\n(.*?)```", section, re.S)[1]
    for old, new in changes.items():
        assert old in text, old
        text = text.replace(old, str(new))
    return text


def slurm_script(recipe, scratch):
    """With a task on each of the two nodes, and no GPUs."""
    size = {"--ntasks-per-node=4 --gpus-per-node=4": "--ntasks-per-node=1"}
    return example("Slurm", size | {"train l3seg": f"train {recipe}", "/scratch/$USER": scratch})


def mpirun_commands(recipe, scratch):
    return example("Open MPI", {"-n 8": "-n 2", "train l3seg": f"train {recipe}", "/scratch/$USER": scratch})


def with_open_mpi(version):
    return {"PATH": f"{os.environ['MEDSEG_CLUSTER_TOOLS']}/openmpi{version}/bin:{os.environ['PATH']}"}


def new_bucket_folder():
    return f"gs://bucket/{uuid.uuid4().hex[:8]}"


class Site:
    """A folder with what the manual assumes: `scans`, and `.venv` with `medseg` in it."""

    def __init__(self, folder, scans, patience=900):
        self.folder, self._patience, self._jobs = folder, patience, []
        (folder / "scans").symlink_to(scans)
        self._bin = folder / ".venv/bin"
        self._bin.mkdir(parents=True)
        (self._bin / "activate").touch()
        self.add_program("medseg", _MEDSEG)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in self._jobs:
            subprocess.run(["scancel", "--quiet", job], check=False)

    def add_program(self, name, script):
        (self._bin / name).write_text(script)
        (self._bin / name).chmod(0o755)

    def start(self, commands, **variables):
        own = {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(self.folder / "user-cache")}
        environment = os.environ | own | {"MEDSEG_HEARTBEAT_SECONDS": "20"} | variables
        environment["PATH"] = f"{self._bin}:{environment['PATH']}"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(["bash", "-ec", commands], cwd=self.folder, env=environment, **pipes)

    def run(self, commands, status=0, **variables):
        process = self.start(commands, **variables)
        output = process.communicate(timeout=self._patience)[0]
        assert process.returncode == status and "Traceback" not in output, output
        return output

    def paused(self, start=0):
        """The ID of the process that waits at PAUSE_AT, once there is one."""
        return next((int(p.name.rpartition("-")[2]) for p in self.folder.glob(f"paused-{start}-*")), None)

    def submit(self, script, **variables):
        (self.folder / "job.sh").write_text(script)
        self._jobs.append(self.run("sbatch --parsable job.sh", **variables).strip())
        return self._jobs[-1]

    def preempt(self):
        self.run("sbatch --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap=true")

    def describe(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run(f"scontrol show job {job}")))

    def output(self, job):
        file = self.folder / f"slurm-{job}.out"
        return file.read_text() if file.exists() else ""

    def wait_until(self, condition, job):
        deadline = time.monotonic() + self._patience
        while True:
            ended = self.describe(job)["JobState"] in _ENDED
            if condition():
                return
            assert not ended and time.monotonic() < deadline, self.output(job)
            time.sleep(0.3)

    def ending(self, job):
        """The job's last state, and how often it was requeued."""
        self.wait_until(lambda: self.describe(job)["JobState"] in _ENDED, job)
        time.sleep(2)  # A requeued job passes through other states.
        facts = self.describe(job)
        return facts["JobState"], int(facts["Restarts"])
