"""`medseg attribute`."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from medseg_jax.commands.outputs import (
    OVERLAY_PIXELS,
    Outcome,
    list_images,
    output_names,
    refuse_to_overwrite,
    write_png,
)
from medseg_jax.console import say, track
from medseg_jax.data.folders import read_folders
from medseg_jax.data.splits import split_for_training
from medseg_jax.data.store import prepare
from medseg_jax.errors import UserError
from medseg_jax.files import PathLike, absolute, write_csv
from medseg_jax.models.attributor import Attributor, Bottleneck
from medseg_jax.models.preprocessing import CLIP_SIDE, Letterbox, box_in_square, clip_square
from medseg_jax.recipes import load_recipe, with_folders
from medseg_jax.report.overlays import draw_heat, thumbnail

_BETAS, _SIGMAS = (0.1, 1.0, 2.0), (0.1, 1.0, 2.0)
_MAX_SEARCH_IMAGES = 50


def attribute(
    inputs: Sequence[str], texts: Sequence[str], destination: PathLike, overrides: Mapping[str, Any]
) -> Outcome:
    """Write each image's map for each text, in 8 bits and at the image's size."""
    if not texts:
        raise UserError("Say what to look for with --text, as in --text polyp.")
    images, out, texts = list_images(inputs), absolute(destination), list(dict.fromkeys(texts))
    names = output_names(dict.fromkeys(images, texts))
    refuse_to_overwrite(
        [folder / name for folder in (out, out / "overlays") for name in names.values()], images
    )
    attributor, outcome = Attributor(load_recipe("vilmedsam", overrides)), Outcome()
    attributor.expect(texts)

    for path, image in track(outcome.readable(images), len(images), "Attributing"):
        square, preview = clip_square(image), thumbnail(image, OVERLAY_PIXELS)
        for text in texts:
            values = _unpad(attributor(square, text), image.height, image.width, image.size)
            write_png(out / names[path, text], Image.fromarray(np.rint(255 * values).astype(np.uint8)))
            write_png(out / "overlays" / names[path, text], draw_heat(preview, values))
            outcome.written += 1
    return outcome


def search_bottleneck(
    folders: Sequence[str], texts: Sequence[str], destination: PathLike, overrides: Mapping[str, Any]
) -> str:
    """Score each β, σ and ℓ of a grid by its maps' soft Dice on a validation split. Returns a summary."""
    if len(folders) > 1 or len(texts) > 1:
        raise UserError("--search takes one data folder and at most one --text.")
    recipe = load_recipe("vilmedsam", {**overrides, **({"data.text": texts[0]} if texts else {})})
    recipe = with_folders(recipe, folders)
    (cases,) = read_folders(recipe.data)
    view = Letterbox(CLIP_SIDE, 16, as_authors=False)
    splits = split_for_training(prepare(cases, view), recipe.data.validation_fraction, recipe.seed)
    # Sorting by content makes the sample an arbitrary one, and the same each time.
    ranked = sorted(splits["val"], key=lambda example: example.image_digest)
    examples = list(itertools.islice((e for e in ranked if e.read()[0]["mask"].any()), _MAX_SEARCH_IMAGES))
    if not examples:
        raise UserError(f"{folders[0]} has no validation image with a mask that is not empty.")
    if not all(example.case.prompts for example in examples):
        raise UserError("Say what to look for with --text, as in --text polyp.")

    attributor = Attributor(recipe)
    if attributor.settings.attribution != "m2ib":
        raise UserError("Only M2IB has β, σ and ℓ to search. Leave model.attribution at m2ib.")
    # What the user has set stays fixed.
    fixed, last = attributor.settings, attributor.clip.module.config.vision.depth - 2
    choices = ((fixed.layer, range(max(last - 2, 0), last + 1)), (fixed.beta, _BETAS), (fixed.sigma, _SIGMAS))
    axes: list[Any] = [values if value is None else [value] for value, values in choices]
    scores: dict[Bottleneck, list[float]] = {
        Bottleneck(b, s, layer): [] for layer, b, s in itertools.product(*axes)
    }
    say(f"Trying {len(scores)} settings on {len(examples)} validation images.")
    for example in track(examples, len(examples), "Searching"):
        arrays, truth = example.read()
        rows, columns = view.extent(truth.height, truth.width)
        mask = arrays["mask"][:rows, :columns]
        for bottleneck, dice in scores.items():
            square_map = attributor(arrays["clip_image"], example.case.prompts[0], bottleneck)
            values = _unpad(square_map, truth.height, truth.width, (columns, rows))
            dice.append(2 * float((values * mask).sum()) / float(values.sum() + mask.sum()))

    table = sorted(((*b, statistics.fmean(dice)) for b, dice in scores.items()), key=lambda row: -row[-1])
    write_csv(absolute(destination) / "search.csv", ("beta", "sigma", "layer", "soft_dice"), table)
    beta, sigma, layer, best = table[0]
    return (
        f"Best soft Dice: {best:.4f}\n"
        f"--set model.beta={beta} --set model.sigma={sigma} --set model.layer={layer}\n"
        "These are tuned on this data set, so a score on it with them is not strictly zero-shot.\n"
        f"All settings: {absolute(destination) / 'search.csv'}"
    )


def _unpad(
    square_map: Float[np.ndarray, "s s"], height: int, width: int, size: tuple[int, int]
) -> Float[np.ndarray, "y x"]:
    """The part of a map that covers an image of this height and width, resized to `size`."""
    box = box_in_square(height, width, len(square_map))
    return np.asarray(Image.fromarray(square_map).resize(size, Image.Resampling.BILINEAR, box))
