"""`medseg attribute`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from medseg_jax.config.recipes import refuse_unused, settings_of
from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.outputs import OVERLAY_PIXELS, clean_prompts, list_images
from medseg_jax.data.overlays import draw_heat, thumbnail
from medseg_jax.data.result_folder import MAIN, ResultFolder, without_results
from medseg_jax.errors import UserError
from medseg_jax.inference.writer import Outcome, Result, ResultWriter
from medseg_jax.models.registry import load_recipe
from medseg_jax.models.vilmedsam.attributor import Attributor
from medseg_jax.models.vilmedsam.letterbox import clip_square, unpad_map
from medseg_jax.storage.files import PathLike, absolute
from medseg_jax.storage.seals import Origin

_SETTINGS = ("model.attribution", "model.precision", "data.window")
_M2IB_SETTINGS = ("model.beta", "model.sigma", "model.layer", "seed")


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
    out = absolute(destination)
    images, texts = without_results(list_images(inputs), out), clean_prompts(texts)
    recipe = load_recipe("vilmedsam", overrides)
    attributor = Attributor(recipe)
    keys = _SETTINGS + (_M2IB_SETTINGS if attributor.settings.attribution == "m2ib" else ())
    refuse_unused(overrides, ("model.clip", *keys), f"{attributor.settings.attribution} maps")
    attributor.prepare_prompts(texts)
    base, settings = attributor.clip.reference, settings_of(recipe)
    job = Origin.of("attribute", base and base.record["sha256"], [settings[key] for key in keys])
    cases = [Case(stem_of(path), path, (), window=recipe.data.window) for path in images]
    folder = ResultFolder(out, cases, dict.fromkeys(images, texts), spell_prompts=True, job=job)
    folder.require_room(MAIN)

    def render(item: tuple[_View, list[np.ndarray]]) -> tuple[Case, dict[str, Result]]:
        (case, (width, height), _, preview), results = item[0], {}
        for text, square_map in zip(texts, item[1], strict=True):
            levels = np.rint(255 * unpad_map(square_map, height, width, (width, height))).astype(np.uint8)
            heat = unpad_map(square_map, height, width, preview.size)
            results[text] = Result({MAIN: levels}, functools.partial(draw_heat, preview, heat))
        return case, results

    writer = ResultWriter(cases, folder)
    maps = ((view, [attributor(view.square, text) for text in texts]) for view in writer.read(_view))
    return writer.write(maps, render, "Attributing")


def _view(case: Case, sample: Sample) -> _View:
    image = sample.picture.image
    return _View(case, image.size, clip_square(image), thumbnail(image, OVERLAY_PIXELS))
