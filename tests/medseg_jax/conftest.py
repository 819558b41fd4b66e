import pytest

import medseg_jax
from tests.medseg_jax import tiny

QUICK = {"train.epochs": 3, "train.batch_size": 8}


@pytest.fixture(scope="session")
def train_command(phantoms):
    """The arguments, but for --out, that give `trained_run`."""
    return ["train", "l3seg-tiny", "--data", str(phantoms), *(f"--set={k}={v}" for k, v in QUICK.items())]


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, phantoms):
    """A finished run of 24 steps. Tests must not change what training wrote."""
    out = tmp_path_factory.mktemp("runs") / "tiny"
    medseg_jax.train("l3seg-tiny", phantoms, out, QUICK)
    return out


@pytest.fixture(scope="session")
def tiny_command(phantoms):
    """As `train_command`, for `tiny_run`."""
    return ["train", "tiny", "--data", str(phantoms), *(f"--set={k}={v}" for k, v in tiny.SETTINGS.items())]


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, phantoms):
    """As `trained_run`, of the model in tiny.py, for tests that any model would do for."""
    out = tmp_path_factory.mktemp("runs") / "tiny"
    medseg_jax.train("tiny", phantoms, out, tiny.SETTINGS)
    return out


@pytest.fixture
def without_charts(monkeypatch):
    """Drawing a report's charts is half the cost of a tiny run, or of scoring one."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
