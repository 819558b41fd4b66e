"""Models as each release stored them must go on giving the same logits, and checkpoints must load.

A file in `released/` has a model's `model.json`, its tensors' shapes, and the logits that it gave, with
weights that are drawn here from their names. Never edit one: add another for a new format.
These need no history and are quick. test_first_release.py runs a release's own code.
"""

import json
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from etils import epath
from orbax.checkpoint import v1 as ocp

import medseg_jax
from medseg_jax.models.registry import build_model, load_recipe
from medseg_jax.runtime import devices
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.training.checkpoints import EarlyStopping, restore
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.packing import Packing
from medseg_jax.training.trainer import Trainer
from tests.support import relative_error

RELEASED = sorted((Path(__file__).parent / "released").glob("*.json"))
# `layout_of` the checkpoints that the release itself wrote for these recipes.
FIRST_LAYOUTS = {"l3seg-tiny": 4226829141, "vilmedsam-tiny": 3828572526}


def sample_logits(record, folder):
    def draw(name, shape):
        # The legacy generator's stream is frozen across NumPy's versions.
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        positive = name.endswith(("scale", "var"))
        return np.asarray(
            np.exp(noise / 5) if positive else noise / np.sqrt(np.prod(shape[:-1]) + 9), np.float32
        )

    tensors = {name: draw(name, [int(n) for n in shape.split()]) for name, shape in record["shapes"].items()}
    safetensors.numpy.save_file(tensors, folder / "weights.safetensors")
    (folder / "model.json").write_text(json.dumps(record["model.json"]))
    image = np.random.RandomState(0).randint(0, 256, (50, 70, 3), np.uint8)
    return medseg_jax.load(folder).logits(image, "Two dark lesions.")[::10, ::10]


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.stem)
def test_a_released_model_gives_the_logits_it_gave(file, tmp_path):
    record = json.loads(file.read_text("utf-8"))
    actual, expected = sample_logits(record, tmp_path), np.array(record["logits"])
    assert relative_error(actual - expected.mean(), expected - expected.mean()) < 1e-2


def test_the_hashes_that_runs_record_do_not_drift():
    assert (
        fingerprint(b"scan", [("a", None)], np.arange(3, dtype=np.uint8))
        == "0b7ad18c9ee20368f01e3292a726f109"
    )


def trainer_of(recipe):
    return Trainer(build_model(recipe), make_optimizer(recipe.train, 24, 8), 0, devices.data_mesh())


def write_first_format(checkpoint, plain, stopping):
    """A checkpoint of version 1: a state of plain trees, and no version of its own."""
    words = sum(int(np.ravel(x).view(np.uint32).sum(dtype=np.uint64)) for x in jax.tree.leaves(plain))
    parts = {"state": jax.device_put(plain)._asdict(), "progress": vars(stopping) | {"checksum": words}}
    ocp.save_checkpointables(checkpoint, parts)


def layout_of(checkpoint):
    """A hash of every value's path. It keeps `write_first_format` from drifting along with the reader."""
    trees = [json.loads((checkpoint / part / "_METADATA").read_text()) for part in ("state", "progress")]
    return zlib.crc32(json.dumps([sorted(tree["tree_metadata"]) for tree in trees]).encode())


@pytest.mark.parametrize(
    ("name", "adapter_rate"),
    [
        ("vilmedsam-tiny", 1e-3),
        pytest.param("vilmedsam-tiny", None, marks=pytest.mark.slow),
        pytest.param("l3seg-tiny", 1e-3, marks=pytest.mark.slow),
    ],
)
def test_every_value_of_a_first_format_checkpoint_finds_its_place(name, adapter_rate, tmp_path):
    trainer = trainer_of(load_recipe(name, {"train.adapter_learning_rate": adapter_rate}))
    step, rng, stopping = trainer.sharded_step, np.random.default_rng(0), EarlyStopping(0.5, 1, 8)
    plain = jax.tree.map(lambda x: np.array(rng.uniform(1, 99, x.shape), x.dtype), step.plain_state_shapes())
    write_first_format(tmp_path / "9", plain, stopping)
    if bool(adapter_rate) == bool(load_recipe(name).train.adapter_learning_rate):
        assert layout_of(tmp_path / "9") == FIRST_LAYOUTS[name]
    state, restored = restore(epath.Path(tmp_path), trainer)

    def by_role(state):
        """The parameters and each moment, without the gaps that the optimiser's groups leave."""
        moments = [optax.tree.get_all_with_path(state.optimizer, moment) for moment in ("mu", "nu")]
        trees = [[tree for _, tree in groups] for groups in moments]
        first = jax.tree.map(
            lambda *leaves: next(x for x in leaves if not isinstance(x, optax.MaskedNode)),
            *zip(*trees, strict=True),
            is_leaf=lambda x: isinstance(x, optax.MaskedNode),
        )
        return [{"params": tree, "batch_stats": state.batch_stats} for tree in (state.params, *first)]

    assert restored == stopping and state.step == plain.step
    unpacked = [step.unpack(each) for each in by_role(jax.device_get(state))]
    jax.tree.map(np.testing.assert_array_equal, unpacked, by_role(plain))


def test_the_packed_layout_does_not_drift():
    tree = {
        "z": {"kernel": np.zeros((64, 64)), "bias": np.array([1, 2])},
        "b": {"lora": {"b": np.array([[3], [4]]), "a": np.array([5])}, "kernel": np.array([[6, 7], [8, 9]])},
    }
    tree = jax.tree.map(np.float32, tree)
    packed = Packing(tree).pack(tree)
    assert packed.keys() == {"packed", "z"} and packed["z"].keys() == {"kernel"}
    vectors = {group: vector.tolist() for group, vector in packed["packed"].items()}
    assert vectors == {"adapters": [5, 3, 4], "rest": [6, 7, 8, 9, 1, 2]}
