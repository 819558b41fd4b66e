"""What several subcommands take."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, or a model folder such as RUN/model-last.")
]


def parse(overrides: Sequence[str] | None) -> dict[str, Any]:
    from medseg_jax.recipes import parse_overrides

    return parse_overrides(overrides or [])
