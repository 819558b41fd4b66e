"""Fills the working folder with what release 0.1.0 stores. It runs on that release's code, not today's.

python write_with_first_release.py SOURCE

The working folder already has `scan.png`, two PyTorch encoders in `swin` and `bert`, and `study.yaml`.
"""

# ruff: noqa: I001  It would take the modules that have since moved for another project's.
import itertools
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from etils import epath

import medseg_jax
from medseg_jax import cli, process
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.models.registry import build_model
from medseg_jax.recipes import load_recipe
from medseg_jax.saved_model import save_model
from medseg_jax.training.trainer import Trainer
from medseg_nn import partition
from tests.support import draw_without_compiling

PROMPT = "the dark lesion"
DATA = "runs/demo/phantoms"
QUICK = f"--data {DATA} --set train.epochs=3 --set train.batch_size=4"


def medseg(command, status=0):
    try:
        cli.run(command.split())
    except SystemExit as ending:
        assert ending.code == status, command


def save_untrained(run, recipe, settings):
    """Random weights spare compiling a step, and leave no adapter near zero, where a fault would hide."""
    with pytest.MonkeyPatch.context() as patch:
        draw_without_compiling(patch)
        recipe = load_recipe(recipe, {f"model.{key}": value for key, value in settings.items()})
        model = build_model(recipe)
        model.expect([PROMPT])
    trainable, _ = partition(model.variables["params"], model.trainable_mask())
    trained = {"params": trainable, "batch_stats": model.variables["batch_stats"]}
    save_model(epath.Path("runs", run, "model"), model, recipe, trained, {"train": [], "val": []})


def interrupt_at(number):
    step, count = Trainer.step, itertools.count(1)

    def interrupted_step(self, batch):
        if next(count) == number:
            signal.raise_signal(signal.SIGTERM)
        return step(self, batch)

    Trainer.step = interrupted_step


process.configure()
write_phantoms(epath.Path(DATA).resolve(), {"train": 16, "val": 4, "test": 4})
medseg(f"data prepare {DATA} --out prepared")
medseg("convert swin --out converted")

medseg(f"train l3seg-tiny {QUICK} --out runs/demo")
medseg(f"eval runs/demo --data {DATA} --out scores")
medseg(f"study study.yaml {QUICK} --out study")
save_untrained("mine", "l3seg-tiny", {"vision": "converted", "text": "bert", "image_size": 32})
save_untrained("words", "vilmedsam-tiny", {})
for run in ("demo", "mine", "words"):
    np.save(f"logits-{run}.npy", medseg_jax.load(f"runs/{run}").logits("scan.png", PROMPT))
    medseg(f"export runs/{run} --to pytorch --out exports/{run}")
medseg(f"predict runs/demo {DATA}/images --text lesion --out masks")

interrupt_at(6)
medseg(f"train l3seg-tiny {QUICK} --out runs/interrupted", 128 + signal.SIGTERM)

# An editable install offers today's modules wherever this release's are not found first.
source = Path(sys.argv[1])
packages = {file.parent.name for file in source.glob("*/__init__.py")}
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in packages:
        assert Path(module.__file__).is_relative_to(source), module
