"""`data check` and `data prepare`."""

import json
from typing import Annotated

import typer

from medseg_jax.cli.options import Overrides, parse_overrides

app = typer.Typer(help="Check a data folder, or prepare it once for many runs.", no_args_is_help=True)
Source = Annotated[str, typer.Argument(metavar="DIR", help="A data folder, or its table.")]


@app.command()
def check(
    source: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the contact sheet goes. By default, the cache.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Count the images, draw a contact sheet and list every problem. Exits with 1 if there is any."""
    from medseg_jax.data.checks.check import as_text, check_data

    result = check_data(source, out, parse_overrides(overrides))
    print(json.dumps(result, indent=2) if as_json else as_text(result))
    if result["problems"]:
        raise typer.Exit(1)


@app.command()
def prepare(
    source: Source,
    out: Annotated[str, typer.Option(metavar="DIR", help="The TFDS data folder to write into.")],
    overrides: Overrides = None,
) -> None:
    """Write a self-contained TFDS data set, which --data accepts."""
    from medseg_jax.data.prepare import prepare_data

    count, folder = prepare_data(source, out, parse_overrides(overrides))
    print(f"{count} image{'' if count == 1 else 's'} in {folder}")
