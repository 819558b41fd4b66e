import ast
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.conversion.support import FIXTURES
from tests.support import shared

EXAMPLES = Path(__file__).parents[1] / "examples"
PACKAGES = ("conversion", "l3seg_jax", "medseg_jax", "medseg_nn", "vilmedsam_jax")


def run(name):
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.fixture
def run_with(monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return run(name)

    return run_example


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_uses_only_documented_names(example):
    manual = " ".join(page.read_text("utf-8") for page in (EXAMPLES.parent / "docs").glob("*.md"))
    names = re.findall(r"medseg_jax\.(\w+)", source := example.read_text("utf-8"))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGES):
            names += [node.module, *(alias.name for alias in node.names)]
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []


@pytest.mark.slow
def test_an_own_loss_and_augmentation_learn(run_with, tmp_path):
    segmenter = run_with("own_loss_and_augmentation.py", tmp_path)["segmenter"]
    assert segmenter.validation["dice_mean"] > 0.9


def test_an_own_model_learns(run_with, tmp_path):
    assert run_with("own_model.py", tmp_path)["scores"]["dice_mean"] > 0.9


@pytest.mark.slow
def test_an_own_loop_ends_in_a_model_that_the_command_takes(run_with, medseg, phantoms, tmp_path):
    model = tmp_path / "model"
    assert run_with("own_loop.py", model)["scores"]["dice_mean"] > 0.9
    assert "11 images" in medseg("eval", model, "--data", phantoms)
    scan = phantoms / "images/test_000.png"
    assert "1 mask" in medseg("predict", model, scan, "--text", "the disc", "--out", tmp_path / "masks")
    medseg(
        "train",
        "l3seg-tiny",
        "--data",
        phantoms,
        "--init",
        model,
        "--set=train.max_steps=1",
        "--out",
        tmp_path / "run",
    )


@pytest.mark.slow
def test_a_sweep_cuts_its_hopeless_run_short(run_with, tmp_path):
    results = run_with("sweep.py", tmp_path)["results"]
    epochs = [len((tmp_path / f"{rate}/validation.jsonl").read_text().splitlines()) for rate in results]
    assert results[1e-2] > 0.9 > results[1e-6] and epochs[0] == 6 > epochs[1]


@pytest.mark.lengthy
def test_two_models_learn_lungs_from_arrays(run_with, tmp_path, capsys):
    run_with("train_on_arrays.py", shared("data/covid-qu-ex"), tmp_path)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert len(printed) == 2 and all(float(a) == float(b) > 0.85 for _, a, b in printed)


def test_inspecting_a_checkpoint_shows_every_block(tmp_path, monkeypatch, capsys):
    Image.radial_gradient("L").save(tmp_path / "scan.png")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "scan.png"), str(FIXTURES / "microsoft_swin.pth")])
    run("inspect_features.py")
    assert capsys.readouterr().out.count("_block_") == 6


@pytest.mark.slow
def test_seeds_differ_and_gradients_find_the_inverted_mask():
    result = run("vmap_examples_and_seeds.py")
    assert len(np.unique(result["losses"][:, -1])) == 4
    assert result["norms"].argmax() == 5
