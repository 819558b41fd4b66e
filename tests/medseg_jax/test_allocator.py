"""Counted in page faults, and in processes of their own, since the settings cannot be undone."""

import json
import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

PROGRAM = """
import json, resource, sys
import jax, medseg_jax
from medseg_jax.allocator import Workspace

x = jax.numpy.ones(9000)  # XLA's threads now run.
medseg_jax.load(sys.argv[1])
grow = lambda x: jax.lax.while_loop(lambda a: a[0, 0] < 3, lambda a: a + 1, x[:, None] * x)[0] / 3
step = jax.jit(grow).lower(x).compile()
size = step.memory_analysis().temp_size_in_bytes
workspace, faults = Workspace(size), []
for _ in range(12):
    workspace.prepare()
    x = step(x).block_until_ready()
    usage = resource.getrusage(resource.RUSAGE_SELF)
    faults.append((usage.ru_minflt, 1024 * usage.ru_maxrss))
print(json.dumps([size, faults[0], faults[-1], jax.config.jax_compilation_cache_dir]))
"""


def test_a_program_that_loads_a_model_reuses_one_steps_memory_and_its_compilations(trained_run):
    environment = {name: value for name, value in os.environ.items() if "CACHE_DIR" not in name}
    done = subprocess.run([sys.executable, "-c", PROGRAM, trained_run], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr
    size, first, last, cache = json.loads(done.stdout)
    faults, growth = (after - before for before, after in zip(first, last, strict=True))
    assert size > 3e8 and growth < size / 10 and faults < size / 4096 / 10
    assert cache.startswith(os.environ["MEDSEG_CACHE"]) and os.listdir(cache)
