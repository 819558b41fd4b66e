import csv
import itertools
import json
import os
import shutil
import signal

import filelock
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from jax.flatten_util import ravel_pytree

import medseg_jax
from medseg_jax.models.cost import count_parameters
from medseg_jax.models.registry import build_model, load_recipe, read_saved_model
from medseg_jax.runtime import devices
from medseg_jax.training.trainer import Trainer
from medseg_nn import partition
from tests.medseg_jax import tiny
from tests.medseg_jax.runs import assert_same_run, losses
from tests.support import relative_error

pytestmark = pytest.mark.usefixtures("without_charts")


def test_a_run_learns_and_holds_its_files(trained_run):
    history = losses(trained_run)
    assert len(history) == 24 and np.mean(history[-4:]) < 0.8 * np.mean(history[:4])
    assert {"config.yaml", "checkpoints", "model", "model-last", "report.html"} <= set(
        os.listdir(trained_run)
    )


def test_frozen_weights_stay_bit_identical_and_have_no_optimiser_state(trained_run):
    model = build_model(load_recipe("l3seg-tiny"))
    trainable, frozen = partition(model.variables["params"], model.trainable_mask(model.variables["params"]))
    after = flatten_dict(read_saved_model(trained_run / "model-last").variables["params"])
    for path, before in flatten_dict({**frozen, "text": model.prompts.params}).items():
        assert after[path].tobytes() == before.tobytes()
    assert all((after[path] != before).any() for path, before in flatten_dict(trainable).items())

    state = Trainer(model, optax.adamw(1e-3), 0, devices.data_mesh()).state
    for moment in ("mu", "nu"):
        assert count_parameters(optax.tree.get(state.optimizer, moment)) == count_parameters(trainable)


def test_an_interrupted_run_resumes_to_the_same_bits(medseg, train_command, trained_run, tmp_path):
    with pytest.raises(SystemExit, match="143"):
        recipe = trained_run / "config.yaml"
        medseg_jax.train(recipe, None, tmp_path, on_validation=lambda _: signal.raise_signal(signal.SIGTERM))
    assert len(losses(tmp_path)) == 9  # One step into the second epoch.
    # As a crash after the checkpoint would leave it.
    with (tmp_path / "history.jsonl").open("a") as history:
        history.write('{"step": 10, "loss": 9.0, "seconds": 1.0}\n\0\0\0\n{"step": 11, "lo')
    medseg(*train_command, "--out", tmp_path)
    assert_same_run(tmp_path, trained_run)


def test_a_loss_that_is_not_finite_stops_the_run_at_its_last_good_state(phantoms, tmp_path):
    batches = medseg_jax.create("tiny", tiny.SETTINGS).batches(phantoms, epochs=2)
    tenth = next(itertools.islice(batches, 9, None)).image

    def spoil_the_tenth(key, batch):
        return batch.replace(text=batch.text * jnp.where((batch.image == tenth).all(), jnp.nan, 1))

    with pytest.raises(medseg_jax.UserError, match="loss is not finite at step 10, in epoch 2, on train_"):
        medseg_jax.train("tiny", phantoms, tmp_path, tiny.SETTINGS, augmentation=spoil_the_tenth)
    last_good = medseg_jax.load(tmp_path / "model-last").variables
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(last_good))
    assert max(map(int, os.listdir(tmp_path / "checkpoints"))) == len(losses(tmp_path)) == 9


def test_training_stops_early_and_keeps_the_best_model(phantoms, tmp_path):
    uphill_after_one_epoch = optax.adam(lambda step: jnp.where(step < 8, 0.1, -0.3))
    settings = tiny.SETTINGS | {"train.patience": 1, "checkpoint.every_steps": 5}
    segmenter = medseg_jax.train("tiny", phantoms, tmp_path, settings, optimizer=uphill_after_one_epoch)
    first, second = map(json.loads, (tmp_path / "validation.jsonl").read_text().splitlines())
    assert segmenter.validation["dice_pooled"] == first["dice_pooled"] > second["dice_pooled"]
    assert len(losses(tmp_path)) == 16
    assert sorted(map(int, os.listdir(tmp_path / "checkpoints"))) == [8, 15, 16]
    best, last = (
        safetensors.numpy.load_file(tmp_path / m / "weights.safetensors") for m in ("model", "model-last")
    )
    assert (best["params/head/kernel"] != last["params/head/kernel"]).any()


def test_a_batch_equals_its_accumulated_images_even_with_an_empty_mask(tmp_path):
    class OneLayer(medseg_jax.Model):
        SQUARED_DICE = True

        def make_module(self):
            return nn.Conv(1, (3, 3))

    images = np.random.default_rng(0).integers(0, 256, (4, 32, 32), np.uint8)
    records = [{"image": x, "mask": x > 255 - 50 * i, "split": "train"} for i, x in enumerate(images)]
    settings = {
        "model.image_size": 32,
        "data.validation_fraction": 0,
        "train.epochs": 1,
        "train.batch_size": 4,
    }
    before, steps = medseg_jax.create(OneLayer, settings).variables, []
    for at_once in (4, 1):
        changes, out = settings | {"train.micro_batch_size": at_once}, tmp_path / str(at_once)
        after = medseg_jax.train(OneLayer, records, out, changes, optimizer=optax.sgd(1.0)).variables
        steps.append(ravel_pytree(before)[0] - ravel_pytree(after)[0])
    assert losses(tmp_path / "1") == pytest.approx(losses(tmp_path / "4"), rel=1e-5)
    assert relative_error(steps[1], steps[0]) < 1e-3


def test_another_job_never_overwrites_a_run(medseg, tiny_command, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    assert "seed was 0, not 1" in medseg(*tiny_command, "--set", "seed=1", "--out", run, fails=True)
    with filelock.FileLock(run / ".lock"):
        assert "Another job" in medseg(*tiny_command, "--out", run, fails=True)

    data = shutil.copytree(tiny_command[3], tmp_path / "data")
    shutil.copyfile(data / "masks/train_001.png", data / "masks/train_000.png")
    changed = [*tiny_command[:3], data, *tiny_command[4:]]
    assert "its images and masks differed" in medseg(*changed, "--out", run, fails=True)
    assert "is not a run" in medseg(*tiny_command, "--out", data, fails=True)
    assert_same_run(run, tiny_run)


def test_init_starts_from_a_runs_model(medseg, tiny_command, tiny_run, tmp_path):
    medseg(*tiny_command, "--init", tiny_run, "--out", tmp_path)
    assert losses(tmp_path)[0] < 0.8 * losses(tiny_run)[0]


def test_few_shots_are_a_recorded_and_seeded_choice(medseg, tiny_command, tiny_run, tmp_path):
    def trained_on(run):
        rows = csv.DictReader((run / "splits.csv").read_text("utf-8").splitlines())
        return {row["image"] for row in rows if row["split"] == "train"}

    for seed in "01":
        options = ["--init", tiny_run, "--set=data.shots=10", f"--set=seed={seed}"]
        medseg(*tiny_command, *options, "--out", tmp_path / seed)
    a, b = (trained_on(tmp_path / seed) for seed in "01")
    assert len(a) == len(b) == 10 and a != b and a | b <= trained_on(tiny_run)


def test_init_brings_the_encoders_too_and_refuses_another_rank(medseg, train_command, trained_run, tmp_path):
    start, trained = medseg_jax.create("l3seg", {"init": str(trained_run)}), medseg_jax.load(trained_run)
    jax.tree.map(np.testing.assert_array_equal, start.variables, trained.variables)
    other_rank = ["--set", "model.rank=2", "--init", trained_run, "--out", tmp_path]
    assert "do not fit" in medseg(*train_command, *other_rank, fails=True)


def test_a_gpu_that_jax_cannot_use_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", str(tmp_path))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ValueError, match=r"pip install '\.\[cuda\]'"):
        devices.data_mesh()
