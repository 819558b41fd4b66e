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
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import medseg_jax
from medseg_jax import UserError
from medseg_jax.models.registry import read_saved_model
from tests.medseg_jax.cluster import one_layer
from tests.medseg_jax.conftest import QUICK
from tests.medseg_jax.runs import assert_same_run, losses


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
    phantoms, trained_run, tmp_path, damage, capsys
):
    run = shutil.copytree(trained_run, tmp_path / "run")
    damage(run / "checkpoints/24")
    medseg_jax.train("l3seg-tiny", phantoms, run, QUICK)
    (aside,) = (run / "damaged-checkpoints").iterdir()
    assert re.search(f"step 24 is damaged.*{re.escape(str(aside))}", capsys.readouterr().err)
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
def test_a_full_disk_loses_nothing(medseg, train_command, phantoms, trained_run, small_disk, step, room):
    run, filler = small_disk / "run", small_disk / "filler"
    settings = QUICK | {"checkpoint.every_steps": step}

    def fill(line):
        if line["step"] == 9:
            while not (run / "model/model.json").exists():
                time.sleep(0.01)
            filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))

    # A run that a callback may end waits for each validation, so by step 9 the first epoch is being saved.
    with pytest.raises(UserError, match=f"The disk that holds {re.escape(str(run))}.*is full"):
        medseg_jax.train("l3seg-tiny", phantoms, run, settings, on_step=fill, on_validation=lambda _: False)
    assert "8" in os.listdir(run / "checkpoints") and read_saved_model(run).variables
    filler.unlink()
    medseg(*train_command, f"--set=checkpoint.every_steps={step}", "--out", run)
    assert_same_run(run, trained_run)


def test_where_locks_do_not_hold_the_earlier_job_yields(phantoms, tmp_path):
    def take_over(line):
        if line["step"] == 1:
            (tmp_path / ".owner").write_text("a later job")

    with pytest.raises(UserError, match="Another job has taken over"):
        medseg_jax.train("l3seg-tiny", phantoms, tmp_path, QUICK, on_step=take_over)
    assert not (tmp_path / "model").exists() and not os.listdir(tmp_path / "checkpoints")


def test_running_out_of_memory_names_the_settings_that_help(tmp_path):
    def exhaust(_):
        jax.jit(lambda: jnp.zeros((2**25, 2**25)))().block_until_ready()

    with pytest.raises(UserError, match=r"out of memory.*micro_batch_size.*remat.*sharding"):
        one_layer.train(tmp_path, on_step=exhaust)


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
