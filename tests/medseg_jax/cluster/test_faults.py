"""Disks that fill, files that rot and jobs that collide."""

import collections
import logging
import os
import re
import shutil
import subprocess
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from medseg_jax.cli.failures import explain
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from medseg_jax.models.registry import read_saved_model
from medseg_jax.training import milestones
from tests.medseg_jax.runs import assert_same_run, before_step, losses


def largest_file(checkpoint):
    return max((p for p in checkpoint.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_a_bit(checkpoint):
    content = bytearray(largest_file(checkpoint).read_bytes())
    content[len(content) // 2] ^= 1
    largest_file(checkpoint).write_bytes(content)


def empty_every_file(checkpoint):
    for path in filter(os.path.isfile, checkpoint.rglob("*")):
        path.write_bytes(b"")


@pytest.mark.parametrize("damage", [flip_a_bit, pytest.param(empty_every_file, marks=pytest.mark.slow)])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(
    medseg, train_command, trained_run, tmp_path, damage, monkeypatch
):
    run, said = shutil.copytree(trained_run, tmp_path / "run"), []
    monkeypatch.setattr("medseg_jax.training.checkpoints.say", said.append)
    damage(run / "checkpoints/24")
    medseg(*train_command, "--out", run)
    (aside,) = (run / "damaged-checkpoints").iterdir()
    assert "step 24 is damaged" in said[0] and str(aside) in said[0]
    assert_same_run(run, trained_run)


def test_with_no_readable_checkpoint_nothing_is_touched(medseg, train_command, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    empty_every_file(run / "checkpoints")
    assert "No checkpoint" in medseg(*train_command, "--out", run, fails=True)
    assert os.listdir(run / "checkpoints") and not (run / "damaged-checkpoints").exists()
    shutil.rmtree(run / "checkpoints")
    assert "checkpoints are gone" in medseg(*train_command, "--out", run, fails=True)
    assert_same_run(run, trained_run)


@pytest.fixture
def small_disk(tmp_path):
    mounting = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path], capture_output=True
    )
    if mounting.returncode:
        pytest.skip("needs the right to mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "room"), [(14, 100_000), (16, 0)], ids=["during a checkpoint", "during a model"]
)
def test_a_full_disk_loses_nothing(medseg, train_command, trained_run, small_disk, monkeypatch, step, room):
    run, filler = small_disk / "run", small_disk / "filler"
    command = [*train_command, f"--set=checkpoint.every_steps={step}", "--out", run]

    def fill(_):
        while not (run / "model/model.json").exists():
            time.sleep(0.01)
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))

    with monkeypatch.context() as patch:
        patch.setattr(milestones, "SCORING_STEPS", 1)  # The first epoch is being saved by then.
        before_step(patch, step, fill)
        message = medseg(*command, fails=True)
    assert f"The disk that holds {run}" in message and "is full" in message
    assert "8" in os.listdir(run / "checkpoints") and read_saved_model(run).variables
    filler.unlink()
    medseg(*command)
    assert_same_run(run, trained_run)


def test_where_locks_do_not_hold_the_earlier_job_yields(medseg, train_command, tmp_path, monkeypatch):
    before_step(monkeypatch, 2, lambda _: (tmp_path / ".owner").write_text("a later job") and None)
    assert "Another job has taken over" in medseg(*train_command, "--out", tmp_path, fails=True)
    assert not (tmp_path / "model").exists() and not os.listdir(tmp_path / "checkpoints")


def test_running_out_of_memory_names_the_settings_that_help():
    with pytest.raises(Exception, match="memory") as failure:
        jax.jit(lambda: jnp.zeros((2**25, 2**25)))().block_until_ready()
    assert re.search("out of memory.*micro_batch_size.*remat.*sharding", explain(failure.value))


def test_a_run_compiles_each_function_once_and_writes_events_and_a_trace(
    medseg, train_command, tmp_path, caplog
):
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        medseg(*train_command, "--set=train.profile_steps=2", "--out", tmp_path)
    compiled = collections.Counter(re.findall(r"Compiling jit\((\S+)\)", caplog.text))
    assert compiled["step"] == compiled["encode"] == 1 and set(compiled.values()) == {1}, compiled

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    np.testing.assert_allclose([e.value for e in events.Scalars("train/loss")], losses(tmp_path))
    assert [e.step for e in events.Scalars("validation/dice_pooled")] == [8, 16, 24]
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
