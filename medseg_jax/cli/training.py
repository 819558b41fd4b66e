"""`demo`, `info` and `train`."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any

import typer

import medseg_jax
from medseg_jax.cli.options import Overrides, parse_overrides
from medseg_jax.cli.scoring import print_scores
from medseg_jax.errors import UserError


def demo(
    out: Annotated[str, typer.Option(metavar="RUN", help="Where the run goes.")] = "runs/demo",
    overrides: Overrides = None,
) -> None:
    """Train a tiny model on drawn scans and write a report. Needs no data and no download."""
    from medseg_jax.training.demo import demo

    scores, run = demo(out, parse_overrides(overrides))
    print_scores(scores)
    print(f"Report: {run.report}")


def info(
    recipe: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="A built-in name or a YAML file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    target: Annotated[
        str | None,
        typer.Option(metavar="CARD", help="Compile its step for a100, a100-40gb or h100. Needs no GPU."),
    ] = None,
    devices: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=4096, help="How many of them. By default one.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """List the recipes and devices, or show a recipe's sizes, cost and settings."""
    if overrides and recipe is None:
        raise UserError("--set changes a recipe. Name one, as in `medseg info l3seg --set model.rank=4`.")
    if (target is not None and recipe is None) or (devices and target is None):
        raise UserError("A plan needs a recipe and a card, as in `medseg info l3seg --target a100`.")
    if target is not None:
        os.environ["JAX_PLATFORMS"] = "cpu"  # A login node has no driver, and a busy node's cards are taken.
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # No job may find this untuned code.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA logs two minutes of compiling as an error.

    from medseg_jax.planning.info import describe_installation, describe_recipe

    if recipe is None:
        facts = describe_installation()
    else:
        facts = describe_recipe(recipe, parse_overrides(overrides), target, devices or 1)
    print(json.dumps(facts, indent=2) if as_json else "\n".join(_outline(facts)))


def train(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A name from `medseg info`, or a YAML file.")
    ],
    out: Annotated[str, typer.Option(metavar="RUN", help="Where the run goes.")],
    data: Annotated[list[str] | None, typer.Option(metavar="DIR...", help="Data folders or tables.")] = None,
    init: Annotated[str | None, typer.Option(metavar="RUN", help="Start from this run's model.")] = None,
    overrides: Overrides = None,
) -> None:
    """Train a model. The same command again resumes it."""
    changes = parse_overrides(overrides)
    segmenter = medseg_jax.train(recipe, data or None, out, changes, init=init)

    from medseg_jax.runtime import cluster

    if cluster.is_leader():
        if segmenter.validation:
            print_scores(segmenter.validation)
        print(f"Model: {out.rstrip('/')}/model\nReport: {out.rstrip('/')}/report.html")


def _outline(facts: Mapping[str, Any], indent: str = "") -> list[str]:
    lines, width = [], max(map(len, facts))
    for key, value in facts.items():
        if isinstance(value, Mapping):
            lines += [f"{indent}{key}", *_outline(value, indent + "  ")]
        else:
            lines.append(f"{indent}{key:<{width}}  {f'{value:,}' if type(value) is int else value}")
    return lines
