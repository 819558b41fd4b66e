"""`medseg demo`."""

from collections.abc import Mapping
from typing import Any

from medseg_jax.commands.evaluate import Job, evaluate_segmenter
from medseg_jax.commands.train import train
from medseg_jax.console import say
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.files import PathLike, absolute
from medseg_jax.recipes import load_recipe, with_folders
from medseg_jax.report.page import Section, write_report
from medseg_jax.saved_model import read_saved_model
from medseg_jax.training.run import PHANTOMS, Run

_SCANS = {"train": 640, "val": 64, "test": 128}


def demo(out: PathLike, overrides: Mapping[str, Any]) -> tuple[Section, Run]:
    """Train `l3seg-tiny` on phantoms, and score it on held-out ones with true and with wrong prompts."""
    run = Run(absolute(out))
    phantoms = run.folder / PHANTOMS
    recipe = with_folders(load_recipe("l3seg-tiny", overrides), [str(phantoms)])
    run.check(recipe)
    if not (phantoms / "prompts.csv").exists():
        say(f"Drawing {sum(_SCANS.values())} phantom scans.")
        write_phantoms(phantoms, _SCANS)

    segmenter, _ = train(recipe, run.folder)
    section, _ = evaluate_segmenter(
        segmenter, read_saved_model(run.folder), Job(str(phantoms), controls=True)
    )
    write_report(run.report, "L³Seg demo", recipe, [section], run)
    return section, run
