"""`eval` and `score`."""

from typing import TYPE_CHECKING, Annotated

import typer

import medseg_jax
from medseg_jax.cli.options import Overrides, RunArgument, parse_overrides
from medseg_jax.errors import UserError
from medseg_jax.metrics.tolerance import DEFAULT_TOLERANCE

if TYPE_CHECKING:
    from medseg_jax.metrics.results import Scores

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
    if len(data) > 1:
        raise UserError("`medseg eval` scores one --data at a time.")
    changes = parse_overrides(overrides)

    from medseg_jax.runtime import cluster

    cluster.join_job()
    scores = medseg_jax.evaluate(
        run,
        data[0],
        split=split,
        controls=controls,
        resolution=resolution,
        tolerance=tolerance,
        exclude=exclude or (),
        without_duplicates=without_duplicates,
        out=out or True,
        overrides=changes,
    )
    if cluster.is_leader():
        print_scores(scores)
        print(f"Results: {scores.folder}")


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
    scores = medseg_jax.score(
        predictions,
        masks,
        split=split,
        tolerance=tolerance,
        missing=missing,
        prediction_label=prediction_label,
        out=out,
        overrides=parse_overrides(overrides),
    )
    print_scores(scores)
    print(f"Results: {out}")


def print_scores(scores: "Scores") -> None:
    from medseg_jax.report.section import Section

    section = Section(scores.title, scores)
    print(f"{section.title}: {section.extent()}")
    table = section.table()
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    intervals = ["In brackets: 95% bootstrap intervals."] if scores["intervals"] else []
    for remark in intervals + scores["remarks"]:
        print(f"  {remark}")
