"""`eval` and `score`."""

from typing import TYPE_CHECKING, Annotated

import typer

from medseg_jax.cli.options import Overrides, RunArgument, parse
from medseg_jax.errors import UserError

if TYPE_CHECKING:
    from medseg_jax.report.page import Section


def evaluate(
    run: RunArgument,
    data: Annotated[list[str], typer.Option(metavar="DIR", help="A data folder or table.")],
    split: Annotated[
        str | None,
        typer.Option(metavar="A[,B]", help="Among train, val and test. By default test, or else val."),
    ] = None,
    controls: Annotated[
        bool, typer.Option("--controls", help="Also score empty and shuffled prompts.")
    ] = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="By default, a folder in RUN/eval.")] = None,
    overrides: Overrides = None,
) -> None:
    """Score a model against masks, each image at its own size."""
    from medseg_jax import cluster
    from medseg_jax.commands.evaluate import Job, evaluate

    if len(data) > 1:
        raise UserError("`medseg eval` scores one --data at a time.")
    splits = list(dict.fromkeys(name.strip().lower() for name in split.split(","))) if split else []
    cluster.join()
    section, folder = evaluate(run, Job(data[0], splits, controls, out, parse(overrides)))
    if cluster.is_leader():
        print_scores(section)
        print(f"Results: {folder}")


def print_scores(section: "Section") -> None:
    print(f"{section.title}: {section.metrics['n']} images")
    keys = ("dice_pooled", "dice_mean", "iou_pooled", "iou_mean")
    print(f"  {'prompts':<9}", *(f"{key:>12}" for key in keys))
    for name, metrics in {"as given": section.metrics, **section.controls}.items():
        print(f"  {name:<9}", *(f"{metrics[key]:12.4f}" for key in keys))
    for remark in section.remarks:
        print(f"  {remark}")


def score() -> None:
    raise NotImplementedError
