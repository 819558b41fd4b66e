"""`convert` and `export`."""

from typing import Annotated, Literal

import typer

from medseg_jax.cli.options import Overrides, RunArgument, parse_overrides


def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A hub name, a folder or one file.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder for the model.")],
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="A branch, tag or commit on the hub.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare the result with PyTorch, layer by layer.")
    ] = False,
    prefix: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where the encoder lies in a larger model.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The folder or hub name of the encoder's tokenizer.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Turn PyTorch weights into Flax: an image or text encoder, a CLIP, a SAM, or a whole model."""
    from medseg_jax.porting.convert import convert

    convert(source, out, revision, verify, parse_overrides(overrides), prefix, tokenizer)
    print(f"Model: {out}")


def export(
    run: RunArgument,
    to: Annotated[
        Literal["pytorch", "stablehlo", "authors"],
        typer.Option(help="`authors` is the format of Simple-ViLMedSAM's released code."),
    ],
    out: Annotated[str, typer.Option(metavar="PATH", help="A new folder for the export.")],
    merge_lora: Annotated[bool, typer.Option("--merge-lora", help="Fold LoRA into the weights.")] = False,
    tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The length of a StableHLO model's prompts. By default 64."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Write a trained model, with its frozen weights, for PyTorch or as StableHLO."""
    from medseg_jax.porting.export import export

    export(run, to, out, merge_lora, tokens, parse_overrides(overrides))
    print(f"Export: {out}")
