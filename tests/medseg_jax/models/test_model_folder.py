"""A model's folder is whole, finite and its own, and says nothing of where it was trained."""

import contextlib
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from etils import epath

import medseg_jax
from medseg_jax import UserError
from medseg_jax.config.recipes import override, with_folders
from medseg_jax.models import model_folder
from medseg_jax.models.registry import load_recipe, read_saved_model, this_machine
from medseg_jax.runtime.devices import data_mesh
from medseg_jax.training.checkpoints import Checkpoints, EarlyStopping, restore
from medseg_jax.training.trainer import Trainer
from tests.medseg_jax.library import support
from tests.medseg_jax.stored import as_first_version, damaged_descriptions, files_naming

NETWORK = {"architecture": {}, "preprocessing": {}, "bases": {}}


def write(folder, value, recipe=None, network=NETWORK, **options):
    variables = {"params": {"kernel": np.full(64, value, np.float32)}}
    recipe = recipe or load_recipe("pixels")
    model_folder.write_saved_model(epath.Path(folder), recipe, network, variables, {}, {}, **options)
    return folder / "weights.safetensors"


def value_in(folder):
    return read_saved_model(folder).variables["params"]["kernel"][0]


def test_weights_that_are_not_the_models_are_refused(tmp_path):
    weights, other = write(tmp_path / "model", 1), write(tmp_path / "other", 2)
    for content in (weights.read_bytes()[:-128] + bytes(128), other.read_bytes(), b""):
        weights.write_bytes(content)
        with pytest.raises(UserError, match=r"weights\.safetensors is damaged"):
            medseg_jax.load(weights.parent)
    weights.unlink()
    with pytest.raises(UserError, match=r"weights\.safetensors is missing"):
        medseg_jax.load(weights.parent)


def test_a_first_version_model_keeps_its_intensity_rule_and_must_be_finite(tmp_path):
    weights = write(tmp_path, 1)
    assert read_saved_model(tmp_path).recipe.data.window is None
    as_first_version(tmp_path / "model.json")
    assert read_saved_model(tmp_path).recipe.data.window == "bit_depth"
    safetensors.numpy.save_file({"params/kernel": np.float32([1, np.inf])}, weights)
    with pytest.raises(UserError, match=r"params/kernel in .* is not finite"):
        medseg_jax.load(tmp_path)


def test_every_missing_or_mistyped_key_gets_a_message(trained_run, tmp_path):
    model = shutil.copytree(trained_run / "model", tmp_path / "model")
    for _ in damaged_descriptions(model / "model.json"):
        with pytest.raises(UserError, match=r"model\.json"):
            read_saved_model(model)


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_that_is_being_replaced_loads_after_every_write(tmp_path, monkeypatch, version):
    """Each copy is what a kill would leave, and is replaced in turn as on resuming."""

    def states_while_writing(folder, value):
        def replace(path, target):
            original(path, target)
            states.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(states)}")))

        states, original = [], type(epath.Path(folder)).replace
        with monkeypatch.context() as patch:
            patch.setattr(type(epath.Path(folder)), "replace", replace)
            write(folder, value)
        return states

    first = write(tmp_path / "model", 1).read_bytes()
    if version == 1:
        as_first_version(tmp_path / "model/model.json")
    killed = states_while_writing(tmp_path / "model", 2)
    assert [value_in(state) for state in killed] == [1, 2, 2][2 - version :]
    for state in killed:
        before = value_in(state)
        assert {value_in(each) for each in states_while_writing(state, 3)} <= {before, 3}
        (state / "weights.safetensors").write_bytes(first)
        with pytest.raises(UserError, match="checksum differs"):
            value_in(state)


def test_a_model_that_is_replaced_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    def read(file):
        if later:
            write(tmp_path, later.pop())
        return original(file)

    write(tmp_path, 1)
    later, original = [3, 2], model_folder._read
    monkeypatch.setattr(model_folder, "_read", read)
    assert value_in(tmp_path) == 3


def test_a_trained_model_names_no_data_folder(tiny_run, phantoms):
    assert not files_naming(phantoms.parent.parent, tiny_run / "model", tiny_run / "model-last")


def test_a_model_finds_its_folders_and_bases_without_naming_them(trained_run, tmp_path, monkeypatch):
    saved, ward, run = read_saved_model(trained_run), tmp_path / "ward 7", tmp_path / "run"
    changes = {"init": ward, "model.text": ward / "unused", "data.folders": [{"path": ward, "label": "2"}]}
    bases = {"vision": {"source": str(ward / "swin"), "revision": None, "sha256": "0"}}
    write(run / "model", 1, override(saved.recipe, changes), saved.description | {"bases": bases}, run=run)
    assert not files_naming("ward 7", run / "model")

    paths = {"vision": str(ward / "swin"), "text": str(ward / "unused")}
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path / "new cache"))
    recipe = read_saved_model(shutil.copytree(run / "model", tmp_path / "copy")).recipe
    assert recipe.model.bases == paths and with_folders(recipe, [ward]).data.folders[0].label == "2"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert read_saved_model(run).recipe.model.bases == paths


def test_logits_that_are_not_finite_give_no_empty_mask():
    segmenter = medseg_jax.create("pixels", support.SETTINGS)
    segmenter.predictor.variables = jax.tree.map(lambda x: x * jnp.nan, segmenter.predictor.variables)
    with pytest.raises(UserError, match="output is not finite"):
        segmenter.predict(support.TEST[0]["image"])


def test_an_update_that_overflows_is_not_saved(tmp_path):
    """The loss and the gradient of that step are finite, and it is the last."""
    optimizer = optax.scale_by_schedule(lambda count: jnp.where(count == 1, jnp.inf, -0.1))
    with pytest.raises(UserError, match="not finite at step 2"):
        support.train(tmp_path, {"train.max_steps": 2}, optimizer=optimizer)
    read_saved_model(tmp_path / "model-last")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["1"]


def test_batch_statistics_that_overflow_reach_no_state_and_no_resumed_run(tmp_path):
    class Overflowing(nn.Module):
        @nn.compact
        def __call__(self, image, train):
            nn.BatchNorm(not train, use_bias=False, use_scale=False)(1e30 * image)
            return nn.Dense(1)(image)

    class Model(medseg_jax.Model):
        def make_module(self):
            return Overflowing()

    model = Model(recipe := load_recipe("pixels", support.SETTINGS), this_machine(recipe))
    model.load(None)
    trainer = Trainer(model, optax.sgd(0.1), 0, data_mesh())
    trainer.step(model.example_batch(8))
    state = jax.device_get(trainer.state)
    assert state.step == 0

    with contextlib.closing(Checkpoints(folder := epath.Path(tmp_path, "checkpoints"))) as checkpoints:
        checkpoints.save(state._replace(step=np.array(1, np.int32)), EarlyStopping())
        spoilt = jax.tree.map(lambda x: x + np.inf, state.batch_stats)
        checkpoints.save(state._replace(step=np.array(2, np.int32), batch_stats=spoilt), EarlyStopping())
    assert restore(folder, trainer)[0].step == 1
