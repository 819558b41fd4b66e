"""`predict` and `attribute`."""

from typing import TYPE_CHECKING, Annotated

import typer

from medseg_jax.cli.options import Overrides, RunArgument, parse_overrides
from medseg_jax.errors import UserError

if TYPE_CHECKING:
    from medseg_jax.inference.writer import Outcome


def predict(
    run: RunArgument,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE_OR_DIR...", help="Images, or folders of them.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Where the masks go.")],
    text: Annotated[
        list[str] | None, typer.Option(metavar="TEXT...", help="Prompts for every image.")
    ] = None,
    prompts: Annotated[str | None, typer.Option(metavar="TABLE", help="A table of image and text.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write 16-bit probabilities.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Write a mask and an overlay for each image."""
    from medseg_jax.inference.predict import predict
    from medseg_jax.runtime import cluster

    cluster.join_job()
    outcome = predict(run, images, text or [], prompts, out, probabilities, parse_overrides(overrides))
    _conclude(outcome, "mask", out)


def attribute(
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE_OR_DIR...", help="Images, or folders of them.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Where the maps go.")],
    text: Annotated[list[str] | None, typer.Option(metavar="TEXT...", help="Words to look for.")] = None,
    search: Annotated[
        bool,
        typer.Option(
            "--search", help="Given a data folder, find the best β, σ and ℓ on its validation split."
        ),
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Write CLIP's attribution map and a heat-map overlay for each image. Needs no trained model."""
    from medseg_jax.inference.attribute import attribute
    from medseg_jax.runtime import cluster

    cluster.join_job()
    if search:
        from medseg_jax.evaluation.bottleneck_search import search_bottleneck

        summary = search_bottleneck(images, text or [], out, parse_overrides(overrides))
        if cluster.is_leader():
            print(summary)
    else:
        _conclude(attribute(images, text or [], out, parse_overrides(overrides)), "map", out)


def _conclude(outcome: "Outcome", noun: str, out: str) -> None:
    """Every process ends with the job's status, and the leader says why."""
    from medseg_jax.runtime import cluster

    if not cluster.is_leader():
        if outcome.failures:
            cluster.leave(1)
        return
    print(f"{outcome.written} {noun}{'' if outcome.written == 1 else 's'} in {out}")
    if outcome.failures:
        raise UserError("\n".join([f"Some images got no {noun}:", *outcome.failures]))
