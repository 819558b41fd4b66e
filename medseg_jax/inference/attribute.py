"""`medseg attribute`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.outputs import (
    OVERLAY_PIXELS,
    clean_prompts,
    list_images,
    output_names,
    refuse_to_overwrite,
    result_files,
)
from medseg_jax.data.overlays import draw_heat, thumbnail
from medseg_jax.errors import UserError
from medseg_jax.inference.writer import Outcome, Result, ResultWriter
from medseg_jax.models.registry import load_recipe
from medseg_jax.models.vilmedsam.attributor import Attributor
from medseg_jax.models.vilmedsam.letterbox import clip_square, unpad_map
from medseg_jax.storage.files import PathLike, absolute


class _View(NamedTuple):
    case: Case
    size: tuple[int, int]
    square: np.ndarray
    preview: Image.Image


def attribute(
    inputs: Sequence[str], texts: Sequence[str], destination: PathLike, overrides: Mapping[str, Any]
) -> Outcome:
    """Write each image's map for each text, in 8 bits and at the image's size."""
    if not texts:
        raise UserError("Say what to look for with --text, as in --text polyp.")
    images, out, texts = list_images(inputs), absolute(destination), clean_prompts(texts)
    names = output_names(dict.fromkeys(images, texts))
    refuse_to_overwrite(result_files(out, [""], names), images)
    recipe = load_recipe("vilmedsam", overrides)
    attributor = Attributor(recipe)
    attributor.prepare_prompts(texts)

    def render(item: tuple[_View, list[np.ndarray]]) -> tuple[Case, dict[str, Result]]:
        (case, (width, height), _, preview), results = item[0], {}
        for text, square_map in zip(texts, item[1], strict=True):
            levels = np.rint(255 * unpad_map(square_map, height, width, (width, height))).astype(np.uint8)
            heat = unpad_map(square_map, height, width, preview.size)
            results[text] = Result({"": levels}, functools.partial(draw_heat, preview, heat))
        return case, results

    writer = ResultWriter(
        [Case(stem_of(path), path, (), window=recipe.data.window) for path in images], out, names
    )
    maps = ((view, [attributor(view.square, text) for text in texts]) for view in writer.read(_view))
    return writer.write(maps, render, "Attributing")


def _view(case: Case, sample: Sample) -> _View:
    image = sample.picture.image
    return _View(case, image.size, clip_square(image), thumbnail(image, OVERLAY_PIXELS))
