import gc
import os
import re
import tempfile

import pytest
from hypothesis import settings

# Before JAX is imported: tests stay out of the user's cache, and share what they compile.
_CACHE = tempfile.TemporaryDirectory(prefix="medseg-tests-")
os.environ["XDG_STATE_HOME"] = os.path.join(_CACHE.name, "state")
os.environ["MEDSEG_CACHE"] = _CACHE.name
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(_CACHE.name, "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# PyTorch's waiting threads would spin on the cores that XLA is using.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# GPUs would otherwise multiply float32 in TF32, which is too coarse for parity.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

gc.set_threshold(100_000)  # As the command does.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest file starts first, so that no worker is left to finish it alone."""
    items.sort(key=lambda item: item.path.name != "test_vilmedsam.py")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Where PyTorch is not installed, the files that need it are skipped."""
    report = yield
    if report.failed and re.search("No module named '(torch|monai)'", str(report.longrepr)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, "Skipped: needs the dev extra")
    return report


@pytest.fixture
def medseg(capsys):
    """Runs the command in this process. Returns its output or, with `fails`, its one error message."""
    from medseg_jax import cli

    def run(*arguments, fails=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            cli.run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(ending.value.code) == fails, err
        if fails:
            assert err.count("Error: ") == 1
        return err.partition("Error: ")[2] if fails else out

    return run


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    from etils import epath

    from medseg_jax.data.phantoms import write_phantoms

    folder = tmp_path_factory.mktemp("data") / "phantoms"
    write_phantoms(epath.Path(folder), {"train": 60, "val": 8, "test": 11})
    return folder
