"""`medseg demo`."""

from collections.abc import Mapping
from typing import Any

from medseg_jax.config.recipes import override, with_folders
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.evaluation.evaluate import evaluate
from medseg_jax.metrics.results import Scores
from medseg_jax.models.registry import load_recipe
from medseg_jax.report.page import write_report
from medseg_jax.runtime.console import say
from medseg_jax.storage.files import PathLike, absolute
from medseg_jax.training.history import read_lines
from medseg_jax.training.run import PHANTOMS, Run
from medseg_jax.training.train import train

_SCANS = {"train": 640, "val": 64, "test": 128}


def demo(out: PathLike, overrides: Mapping[str, Any]) -> tuple[Scores, Run]:
    """Train `l3seg-tiny` on phantoms, and score it on held-out ones with true and with wrong prompts."""
    run = Run(absolute(out))
    phantoms = run.folder / PHANTOMS
    recipe = with_folders(load_recipe("l3seg-tiny", overrides), [phantoms])
    run.check(override(recipe, run.settled(recipe, overrides)))
    if not (phantoms / "prompts.csv").exists():
        say(f"Drawing {sum(_SCANS.values())} phantom scans.")
        write_phantoms(phantoms, _SCANS)

    scores = evaluate(train(recipe, None, run.folder), phantoms, controls=True, out=True)
    curves = read_lines(run.history), read_lines(run.validation)
    write_report(run.report, "L³Seg demo", recipe, list(filter(None, [scores.section])), *curves)
    return scores, run
