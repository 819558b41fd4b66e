"""The `medseg` command. Each subcommand imports its own work, so that `--help` answers at once."""

import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from medseg_jax.errors import UserError

if TYPE_CHECKING:
    from medseg_jax.commands.outputs import Outcome
    from medseg_jax.report.page import Section

app = typer.Typer(
    help="Text-guided medical image segmentation in JAX. Start with `medseg demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, or a model folder such as RUN/model-last.")
]
# For each command, the option that takes several values, and how many arguments must come before it.
_VARIADIC = {"train": ("--data", 1), "predict": ("--text", 2), "attribute": ("--text", 1)}
_FLAGS = ("--probabilities", "--search")


@app.command()
def demo(
    out: Annotated[str, typer.Option(metavar="RUN", help="Where the run goes.")] = "runs/demo",
    overrides: Overrides = None,
) -> None:
    """Train a tiny model on drawn scans and write a report. Needs no data and no download."""
    from medseg_jax.commands.demo import demo

    section, run = demo(out, _parse(overrides))
    _print_scores(section)
    print(f"Report: {run.report}")


@app.command()
def info(
    recipe: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="A built-in name or a YAML file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    overrides: Overrides = None,
) -> None:
    """List the recipes and devices, or show a recipe's sizes, cost and settings."""
    from medseg_jax.commands.info import describe_installation, describe_recipe

    if overrides and recipe is None:
        raise UserError("--set changes a recipe. Name one, as in `medseg info l3seg --set model.rank=4`.")
    facts = describe_installation() if recipe is None else describe_recipe(recipe, _parse(overrides))
    print(json.dumps(facts, indent=2) if as_json else "\n".join(_outline(facts)))


@app.command()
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
    from medseg_jax.recipes import load_recipe, with_folders

    changes = _parse(overrides) | ({"init": init} if init else {})
    settings = with_folders(load_recipe(recipe, changes), data or [])

    from medseg_jax.commands.train import train

    for section in train(settings, out, changes)[1]:
        _print_scores(section)
    print(f"Model: {out.rstrip('/')}/model\nReport: {out.rstrip('/')}/report.html")


@app.command("eval")
def evaluate(
    run: RunArgument,
    data: Annotated[list[str], typer.Option(metavar="DIR", help="A data folder or table.")],
    split: Annotated[
        str | None,
        typer.Option(metavar="A[,B]", help="Among train, val and test. By default test, or else val."),
    ] = None,
    controls: Annotated[
        bool, typer.Option("--controls", help="Also score empty and shuffled prompts.")
    ] = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="By default, a folder in RUN/eval.")] = None,
    overrides: Overrides = None,
) -> None:
    """Score a model against masks, each image at its own size."""
    from medseg_jax.commands.evaluate import Job, evaluate

    if len(data) > 1:
        raise UserError("`medseg eval` scores one --data at a time.")
    splits = list(dict.fromkeys(name.strip().lower() for name in split.split(","))) if split else []
    section, folder = evaluate(run, Job(data[0], splits, controls, out, _parse(overrides)))
    _print_scores(section)
    print(f"Results: {folder}")


@app.command()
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
    from medseg_jax.commands.predict import predict

    outcome = predict(run, images, text or [], prompts, out, probabilities, _parse(overrides))
    _conclude(outcome, "mask", out)


@app.command()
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
    from medseg_jax.commands.attribute import attribute
    from medseg_jax.commands.search import search_bottleneck

    if search:
        print(search_bottleneck(images, text or [], out, _parse(overrides)))
    else:
        _conclude(attribute(images, text or [], out, _parse(overrides)), "map", out)


@app.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A hub name, a folder or one file.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder for the model.")],
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="A branch, tag or commit on the hub.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare the result with PyTorch, layer by layer.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Turn PyTorch weights into Flax: a Swin, BERT, CLIP or SAM, or a whole segmentation model."""
    from medseg_jax.commands.convert import convert

    convert(source, out, revision, verify, _parse(overrides))
    print(f"Model: {out}")


@app.command()
def export(
    run: RunArgument,
    to: Annotated[
        Literal["pytorch", "stablehlo", "authors"],
        typer.Option(help="`authors` is the format of Simple-ViLMedSAM's released code."),
    ],
    out: Annotated[str, typer.Option(metavar="PATH", help="A new folder for the export.")],
    merge_lora: Annotated[bool, typer.Option("--merge-lora", help="Fold LoRA into the weights.")] = False,
    tokens: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="The length that a StableHLO model's prompts are padded to."),
    ] = 64,
    overrides: Overrides = None,
) -> None:
    """Write a trained model, with its frozen weights, for PyTorch or as StableHLO."""
    from medseg_jax.commands.export import export

    export(run, to, out, merge_lora, tokens, _parse(overrides))
    print(f"Export: {out}")


def _conclude(outcome: "Outcome", noun: str, out: str) -> None:
    print(f"{outcome.written} {noun}{'' if outcome.written == 1 else 's'} in {out}")
    if outcome.failures:
        raise UserError("\n".join([f"Some images got no {noun}:", *outcome.failures]))


def _parse(overrides: Sequence[str] | None) -> dict[str, Any]:
    from medseg_jax.recipes import parse_overrides

    return parse_overrides(overrides or [])


def _print_scores(section: "Section") -> None:
    print(f"{section.title}: {section.metrics['n']} images")
    keys = ("dice_pooled", "dice_mean", "iou_pooled", "iou_mean")
    print(f"  {'prompts':<9}", *(f"{key:>12}" for key in keys))
    for name, metrics in {"as given": section.metrics, **section.controls}.items():
        print(f"  {name:<9}", *(f"{metrics[key]:12.4f}" for key in keys))
    for remark in section.remarks:
        print(f"  {remark}")


def _outline(facts: Mapping[str, Any], indent: str = "") -> list[str]:
    lines, width = [], max(map(len, facts))
    for key, value in facts.items():
        if isinstance(value, Mapping):
            lines += [f"{indent}{key}", *_outline(value, indent + "  ")]
        else:
            lines.append(f"{indent}{key:<{width}}  {f'{value:,}' if type(value) is int else value}")
    return lines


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
    try:
        app(spread_values(arguments), prog_name="medseg")
    except Exception as error:
        from conversion import ConversionError
        from medseg_jax.training.signals import Interrupted

        if not isinstance(error, UserError | ConversionError | OSError | Interrupted):
            raise
        print(error if isinstance(error, Interrupted) else f"Error: {error}", file=sys.stderr)
        sys.exit(128 + error.signal_number if isinstance(error, Interrupted) else 1)


def main() -> None:
    from medseg_jax import process

    process.configure()
    run(sys.argv[1:])
