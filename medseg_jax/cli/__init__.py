"""The `medseg` command. Each subcommand imports its own work, so that `--help` answers at once."""

import itertools
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from medseg_jax.cli import data, predicting, scoring, study, training, weights
from medseg_jax.errors import UserError
from medseg_jax.runtime.failures import ending_job_on_failure, print_error
from medseg_jax.runtime.plugins import import_plugins
from medseg_jax.runtime.process import configure, tuned_for_work
from medseg_jax.runtime.wording import with_flags

app = typer.Typer(
    help="Text-guided medical image segmentation in JAX. Start with `medseg demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print(importlib.metadata.version("medseg-jax"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


app.command()(training.demo)
app.command()(training.info)
app.command()(training.train)
app.command("eval")(scoring.evaluate)
app.command()(predicting.predict)
app.command()(scoring.score)
app.command()(predicting.attribute)
app.add_typer(data.app, name="data")
app.command()(weights.convert)
app.command()(weights.export)
app.command()(study.study)

# For each command, the option that takes several values, and how many arguments must come before it.
_VARIADIC = {
    "train": ("--data", 1),
    "predict": ("--text", 2),
    "attribute": ("--text", 1),
    "study": ("--data", 1),
}
_FLAGS = ("--dry-run", "--probabilities", "--search")


def spread_values(arguments: Sequence[str]) -> list[str]:
    """`--data a b` as `--data a --data b`, since Click gives an option only one value."""
    option, required = _VARIADIC.get(arguments[0] if arguments else "", (None, 0))
    spread, positionals = list(arguments[:1]), 0
    for previous, argument in itertools.pairwise(arguments):
        is_value = previous.startswith("--") and "=" not in previous and previous not in _FLAGS
        if not argument.startswith("-") and not is_value:
            if spread[-2:-1] == [option] and positionals >= required:
                spread.append(spread[-2])
            else:
                positionals += 1
        spread.append(argument)
    return spread


def run(arguments: Sequence[str]) -> None:
    """Run a command and exit. A user's mistake ends in one message, without a traceback."""
    with with_flags():
        try:
            with tuned_for_work(), ending_job_on_failure():
                import_plugins()
                app(spread_values(arguments), prog_name="medseg")
        except UserError as error:
            print_error(error)
            sys.exit(1)


def main() -> None:
    configure()
    run(sys.argv[1:])
