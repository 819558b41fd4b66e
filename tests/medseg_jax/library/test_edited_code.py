"""Nothing that earlier code computed passes for the result of edited code."""

import functools
import gc
import json
import os
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import medseg_jax
from medseg_jax import UserError
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.storage import cache
from medseg_jax.storage.code import code_fingerprint, source_fingerprint
from tests.medseg_jax.library.support import Pixels, losses, train

PROGRAM = """
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np
WEIGHT, TABLE, NAMES = 2.0, np.arange(2000), {"a", "b", "c"}
@jax.jit
def helper(x): return x * WEIGHT
class Net(nn.Module):
    width: int = 3
    @nn.compact
    def __call__(self, x): return nn.relu(x)
def make(scale):
    def loss(logits, masks, power=2):
        return scale * jnp.mean(helper(logits) ** power) + TABLE[0] + len(NAMES) + Net()(masks)
    return loss
part = make(0.5)
"""
EDITS = [
    ("2.0", "3.0"),
    ("x * W", "x + W"),
    ("mean", "sum"),
    ("0.5", "0.6"),
    ("power=2", "power=1"),
    ("relu", "gelu"),
    ("= 3", "= 4"),
    ("np.arange(2000)", "np.arange(2000) + (np.arange(2000) == 999)"),
]


def hash_of(program):
    scope = {"__name__": "__main__"}
    exec(program, scope)
    return code_fingerprint(scope["part"])


def test_a_hash_of_code_follows_every_edit_but_no_comment_or_process():
    hashes = [hash_of(PROGRAM), *(hash_of(PROGRAM.replace(*edit)) for edit in EDITS)]
    assert len(set(hashes)) == len(hashes)
    assert hash_of("# A comment.\n\n" + PROGRAM) == hashes[0]
    program = PROGRAM + "from medseg_jax.storage.code import *; print(code_fingerprint(part))"
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert elsewhere.decode().strip() == hashes[0]


@pytest.mark.parametrize(
    "program",
    [
        "import argparse; args = argparse.Namespace(w=VALUE); part = lambda x: args.w * x",
        "class Net(nn.Module):\n  def __call__(self, x): return VALUE * x\npart = nn.remat(Net)()",
        "import medseg_jax\nclass part(medseg_jax.ModelSettings):\n  width: int = VALUE",
        "part = jax.custom_vjp(lambda x: x); part.defvjp(lambda x: (x, None), lambda _, g: (VALUE * g,))",
        "import optax; part = [optax.clip, optax.clip_by_global_norm][VALUE - 1](1.0)",
        "import optax; part = optax.MultiSteps(optax.sgd(0.1), VALUE)",
    ],
)
def test_an_edit_is_found_behind_a_librarys_objects(program):
    first, again, edited = (hash_of(PROGRAM + program.replace("VALUE", value)) for value in "112")
    assert first == again != edited


def test_a_librarys_part_counts_by_its_arguments():
    def parts():
        return [
            optax.adam(1e-3),
            optax.adam(1e-4),
            optax.lion(1e-3),
            optax.lion,
            functools.partial(optax.lion, b1=0.5),
        ]

    hashes = list(map(code_fingerprint, parts()))
    assert len(set(hashes)) == 5 and hashes == list(map(code_fingerprint, parts()))


def test_a_hash_of_a_package_follows_its_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited/inner").mkdir(parents=True)
    hashes = set()
    for text in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "edited/inner/module.py").write_text(text)
        hashes.add(source_fingerprint("edited"))
    assert len(hashes) == 2


def test_a_finished_run_refuses_an_edited_loss(tmp_path):
    def loss(power):
        return lambda logits, masks: jnp.abs(jax.nn.sigmoid(logits) - masks) ** power

    for _ in range(2):
        train(tmp_path, loss=loss(2))
    with pytest.raises(UserError, match="its code for the loss differed"):
        train(tmp_path, loss=loss(3))
    assert len(losses(tmp_path)) == 6


def test_a_run_records_its_precision_and_refuses_an_edit_to_our_own_loss(tmp_path, monkeypatch):
    train(tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["starts"][0]["precision"] == "float32"
    monkeypatch.setattr(
        "medseg_nn.losses.dice_loss", lambda logits, masks, squared: logits.mean()
    )  # The edit.
    with pytest.raises(UserError, match="its code for the loss differed"):
        train(tmp_path)


@pytest.mark.slow
def test_a_study_trains_anew_after_an_edit(medseg, phantoms, tmp_path):
    study = "title: t\nrecipe: pixels\nseeds: [0]\nrows: [{name: a, set: {loss.edited: 1}}]"
    (tmp_path / "study.yaml").write_text(study)
    for scale, runs in ((1, 1), (1, 1), (2, 2)):
        medseg_jax.register_loss("edited")(lambda logits, masks, scale=scale: scale * logits**2)
        settings = "--set=train.epochs=1", "--set=model.image_size=32"
        medseg("study", tmp_path / "study.yaml", "--data", phantoms, "--out", tmp_path / "out", *settings)
        assert len(list(tmp_path.glob("out/runs/*"))) == runs


def test_preprocessors_that_print_alike_get_their_own_data(phantoms):
    def first_batch(invert):
        class Own(Stretch):
            def inputs(self, image, attribution):
                pixels = super().inputs(image, attribution)["image"]
                return {"image": ~pixels if invert else pixels}

        class OwnPreprocessing(Pixels):
            preprocessing = Own(32)

        return next(medseg_jax.create(OwnPreprocessing).batches(phantoms)).image

    np.testing.assert_array_equal(first_batch(True), ~first_batch(False))


def test_a_saved_model_notices_an_edited_module(tmp_path, capsys):
    def register(width, scale=1):
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                return scale * nn.Dense(1)(nn.Dense(width)(x))

        @medseg_jax.register_model("edited")
        class Edited(medseg_jax.Model):
            def make_module(self):
                return Net()

    register(2)
    segmenter = medseg_jax.create("edited")
    segmenter.save(segmenter.variables, tmp_path)
    medseg_jax.load(tmp_path)
    assert "other code" not in capsys.readouterr().err
    register(2, scale=-1)
    medseg_jax.load(tmp_path)
    assert "other code" in capsys.readouterr().err
    register(3)
    with pytest.raises(UserError, match="do not fit"):
        medseg_jax.load(tmp_path)


def test_no_job_evicts_data_that_a_running_one_reads(phantoms, tmp_path, monkeypatch):
    def entries_after_trimming():
        for mark in tmp_path.glob("entries/*/last_used"):
            os.utime(mark, (0, 0))
        cache.trim()
        return len(list(tmp_path.glob("entries/*")))

    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path))
    monkeypatch.setenv("MEDSEG_CACHE_GB", "0")
    batches = medseg_jax.create("pixels", {"model.image_size": 32}).batches(phantoms, split="val")
    assert entries_after_trimming() == 1 and len(next(batches).image) == 8
    del batches
    gc.collect()
    assert entries_after_trimming() == 0
