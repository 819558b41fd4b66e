"""`data check` and `data prepare`."""

import typer

app = typer.Typer(help="Check a data folder, or prepare it once for many runs.", no_args_is_help=True)
