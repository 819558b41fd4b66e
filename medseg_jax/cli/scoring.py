"""`eval` and `score`."""

from typing import TYPE_CHECKING, Annotated

import typer

from medseg_jax.cli.options import Overrides, RunArgument, parse
from medseg_jax.errors import UserError
from medseg_jax.tolerance import DEFAULT_TOLERANCE

if TYPE_CHECKING:
    from medseg_jax.report.section import Section

Splits = Annotated[
    str | None,
    typer.Option(metavar="A[,B]", help="Among train, val and test. By default test, or else val."),
]
Tolerance = Annotated[
    float,
    typer.Option(metavar="DISTANCE", help="For NSD, in millimetres where known, or else pixels."),
]


def evaluate(
    run: RunArgument,
    data: Annotated[list[str], typer.Option(metavar="DIR", help="A data folder or table.")],
    split: Splits = None,
    controls: Annotated[
        bool, typer.Option("--controls", help="Also score empty and shuffled prompts.")
    ] = False,
    resolution: Annotated[
        str, typer.Option(metavar="image|model", help="Score at each image's own size, or at the model's.")
    ] = "image",
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave this image out. Repeatable.")
    ] = None,
    without_duplicates: Annotated[
        bool,
        typer.Option("--without-duplicates", help="Leave out near-duplicates of the train split's images."),
    ] = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="By default, a folder in RUN/eval.")] = None,
    overrides: Overrides = None,
) -> None:
    """Score a model against masks."""
    from medseg_jax import cluster
    from medseg_jax.commands.evaluate import Job, evaluate

    if len(data) > 1:
        raise UserError("`medseg eval` scores one --data at a time.")
    choices = (resolution, tolerance, exclude or (), without_duplicates)
    job = Job(data[0], _splits(split), controls, out, parse(overrides), *choices)
    cluster.join()
    section, folder = evaluate(run, job)
    if cluster.is_leader():
        print_scores(section)
        print(f"Results: {folder}")


def score(
    predictions: Annotated[str, typer.Argument(metavar="PREDICTIONS", help="A folder of masks, or one.")],
    masks: Annotated[
        str, typer.Argument(metavar="MASKS", help="The true masks, or a data folder or table that has them.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Where to write the scores and the report.")],
    split: Splits = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    missing: Annotated[
        str, typer.Option(metavar="refuse|empty|skip", help="What to do where a prediction is missing.")
    ] = "refuse",
    prediction_label: Annotated[
        str | None, typer.Option(metavar="LABEL", help="The predictions' label, if it is not data.label.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Score any tool's masks as `eval` would."""
    from medseg_jax.commands.score import Comparison, score_masks

    job = Comparison(
        predictions, masks, _splits(split), tolerance, missing, prediction_label, parse(overrides)
    )
    print_scores(score_masks(job, out))
    print(f"Results: {out}")


def print_scores(section: "Section") -> None:
    print(f"{section.title}: {section.extent()}")
    table = section.table()
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    intervals = ["In brackets: 95% bootstrap intervals."] if section.metrics["intervals"] else []
    for remark in intervals + section.remarks:
        print(f"  {remark}")


def _splits(names: str | None) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for name in names.split(","))) if names else []
