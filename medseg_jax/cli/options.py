"""What several subcommands take."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from medseg_jax.errors import UserError

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, or a model folder such as RUN/model-last.")
]


def parse_overrides(assignments: Sequence[str] | None) -> dict[str, Any]:
    """Values stay text until their key's type is known, so a prompt such as `no` is never a boolean."""
    overrides: dict[str, Any] = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write KEY=VALUE, as in train.epochs=10.")
        overrides[key.strip()] = None if value == "null" else value
    return overrides
