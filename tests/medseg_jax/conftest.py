import pytest
from etils import epath

from medseg_jax.config.recipes import with_folders
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.models.registry import load_recipe
from medseg_jax.training.train import train

QUICK = {"train.epochs": 3, "train.batch_size": 8}


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "phantoms"
    write_phantoms(epath.Path(folder), {"train": 60, "val": 8, "test": 11})
    return folder


@pytest.fixture(scope="session")
def train_command(phantoms):
    """The arguments, but for --out, that give `trained_run`."""
    return ["train", "l3seg-tiny", "--data", str(phantoms), *(f"--set={k}={v}" for k, v in QUICK.items())]


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, phantoms):
    """A finished run of 24 steps. Tests must not change what training wrote."""
    out = tmp_path_factory.mktemp("runs") / "tiny"
    train(with_folders(load_recipe("l3seg-tiny", QUICK), [str(phantoms)]), out)
    return out
