import runpy
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.conversion.support import FIXTURES

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_adapting_a_model_learns_the_new_task():
    losses = run("adapt_your_model.py")["losses"]
    assert losses[-1] < 0.1 * losses[0]


def test_inspecting_a_checkpoint_shows_every_block(tmp_path, monkeypatch, capsys):
    Image.radial_gradient("L").save(tmp_path / "scan.png")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "scan.png"), str(FIXTURES / "microsoft_swin.pth")])
    run("inspect_features.py")
    assert capsys.readouterr().out.count("_block_") == 6


def test_seeds_differ_and_gradients_find_the_inverted_mask():
    result = run("vmap_examples_and_seeds.py")
    assert len(np.unique(result["losses"][:, -1])) == 4
    assert result["norms"].argmax() == 5
