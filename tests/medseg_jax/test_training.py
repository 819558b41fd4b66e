import os
import shutil
import signal

import filelock
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

from medseg_jax import cli
from medseg_jax.models.cost import count_parameters
from medseg_jax.models.registry import build_model, load_recipe, read_saved_model
from medseg_jax.runtime import devices
from medseg_jax.training import loop
from medseg_jax.training.trainer import Trainer
from medseg_nn import partition
from tests.medseg_jax.runs import assert_same_run, before_step, losses


def test_a_run_learns_and_holds_its_files(trained_run):
    history = losses(trained_run)
    assert len(history) == 24 and np.mean(history[-4:]) < 0.8 * np.mean(history[:4])
    assert {"config.yaml", "checkpoints", "model", "model-last", "report.html"} <= set(
        os.listdir(trained_run)
    )


def test_frozen_weights_stay_bit_identical_and_have_no_optimiser_state(trained_run):
    model = build_model(load_recipe("l3seg-tiny"))
    trainable, frozen = partition(model.variables["params"], model.trainable_mask())
    after = flatten_dict(read_saved_model(trained_run / "model-last").variables["params"])
    for path, before in flatten_dict({**frozen, "text": model.prompts.params}).items():
        assert after[path].tobytes() == before.tobytes()
    assert all((after[path] != before).any() for path, before in flatten_dict(trainable).items())

    state = Trainer(model, optax.adamw(1e-3), 0, devices.data_mesh()).state
    for moment in ("mu", "nu"):
        assert count_parameters(optax.tree.get(state.optimizer, moment)) == count_parameters(trainable)


def test_an_interrupted_run_resumes_to_the_same_bits(
    medseg, train_command, trained_run, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        before_step(patch, 11, lambda batch: signal.raise_signal(signal.SIGTERM))
        cli.run([*train_command, "--out", str(tmp_path)])
    assert len(losses(tmp_path)) == 11
    # As a crash after the checkpoint would leave it.
    with (tmp_path / "history.jsonl").open("a") as history:
        history.write('{"step": 12, "loss": 9.0, "seconds": 1.0}\n\0\0\0\n{"step": 13, "lo')
    medseg(*train_command, "--out", tmp_path)
    assert_same_run(tmp_path, trained_run)


def test_a_loss_that_is_not_finite_stops_the_run_at_its_last_good_state(
    medseg, train_command, tmp_path, monkeypatch
):
    before_step(monkeypatch, 10, lambda batch: {**batch, "text": batch["text"] * np.nan})
    message = medseg(*train_command, "--out", tmp_path, fails=True)
    assert "The loss is not finite at step 10, in epoch 2, on train_" in message
    last_good = read_saved_model(tmp_path / "model-last").variables
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(last_good))
    assert max(map(int, os.listdir(tmp_path / "checkpoints"))) == len(losses(tmp_path)) == 9


def test_training_stops_early_and_keeps_the_best_model(medseg, train_command, tmp_path, monkeypatch):
    summarise, scores = loop.summarise, iter([0.5, 0.4, 0.9])
    monkeypatch.setattr(
        loop, "summarise", lambda overlaps: summarise(overlaps) | {"dice_pooled": next(scores)}
    )
    medseg(*train_command, "--set", "train.patience=1", "--set=checkpoint.every_steps=5", "--out", tmp_path)
    assert len(losses(tmp_path)) == 16
    assert sorted(map(int, os.listdir(tmp_path / "checkpoints"))) == [8, 15, 16]
    best, last = (
        safetensors.numpy.load_file(tmp_path / m / "weights.safetensors") for m in ("model", "model-last")
    )
    assert (best["params/decoder/head/kernel"] != last["params/decoder/head/kernel"]).any()


def test_another_job_never_overwrites_a_run(medseg, train_command, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    assert "seed was 0, not 1" in medseg(*train_command, "--set", "seed=1", "--out", run, fails=True)
    with filelock.FileLock(run / ".lock"):
        assert "Another job" in medseg(*train_command, "--out", run, fails=True)

    data = shutil.copytree(train_command[3], tmp_path / "data")
    shutil.copyfile(data / "masks/train_001.png", data / "masks/train_000.png")
    changed = [*train_command[:3], data, *train_command[4:]]
    assert "its images and masks differed" in medseg(*changed, "--out", run, fails=True)
    assert "is not a run" in medseg(*train_command, "--out", data, fails=True)
    assert_same_run(run, trained_run)


def test_init_starts_from_a_runs_model(medseg, train_command, trained_run, tmp_path):
    medseg(*train_command, "--init", trained_run, "--out", tmp_path / "more")
    assert losses(tmp_path / "more")[0] < 0.8 * losses(trained_run)[0]
    other_rank = ["--set", "model.rank=2", "--init", trained_run, "--out", tmp_path / "other"]
    assert "do not fit" in medseg(*train_command, *other_rank, fails=True)


def test_a_gpu_that_jax_cannot_use_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", str(tmp_path))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ValueError, match=r"pip install '\.\[cuda\]'"):
        devices.data_mesh()
