"""`study`."""

from typing import Annotated

import typer

from medseg_jax.cli.options import Overrides, parse_overrides
from medseg_jax.errors import UserError


def study(
    name: Annotated[
        str | None, typer.Argument(metavar="[STUDY]", help="A built-in name or a YAML file.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="DIR...", help="Data sets. NAME=DIR says which one it is.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where tables and runs go. Studies can share it.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Score only this data set. Repeatable.")
    ] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="TABLE", help="Long prompts for the test images.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and print the table so far.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Run one of the papers' experiments to its table, or list them. The same command again resumes it.

    Beside a recipe's keys, --set takes recipe=l3seg-tiny and seeds=0,1,2.
    """
    if name is None:
        if data or out or only or prompts or overrides:
            raise UserError("Name a study first. `medseg study` lists them.")
        from medseg_jax.studies.definition import built_in_studies, load_study

        width = max(map(len, built_in_studies()))
        print("\n".join(f"{each:<{width}}  {load_study(each).title}" for each in built_in_studies()))
        return
    if out is None:
        raise UserError("Give a folder for the tables and runs with --out.")

    from medseg_jax.runtime import cluster
    from medseg_jax.runtime.console import say
    from medseg_jax.studies.runner import Order, run_study

    cluster.join_job()
    table = run_study(name, out, Order(data or (), only or (), prompts, parse_overrides(overrides), dry_run))
    if cluster.is_leader():
        print(table.markdown(), end="")
    if not dry_run:
        say(f"Tables: {out.rstrip('/')}/{table.name}.md and .csv")
