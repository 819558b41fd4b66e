"""`medseg attribute`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from medseg_jax.commands.outputs import (
    OVERLAY_PIXELS,
    Outcome,
    clean_prompts,
    list_images,
    output_names,
    refuse_to_overwrite,
    write_png,
)
from medseg_jax.console import track
from medseg_jax.errors import UserError
from medseg_jax.files import PathLike, absolute
from medseg_jax.models.attributor import Attributor
from medseg_jax.models.preprocessing import clip_square, unpad_map
from medseg_jax.recipes import load_recipe
from medseg_jax.report.overlays import draw_heat, thumbnail


def attribute(
    inputs: Sequence[str], texts: Sequence[str], destination: PathLike, overrides: Mapping[str, Any]
) -> Outcome:
    """Write each image's map for each text, in 8 bits and at the image's size."""
    if not texts:
        raise UserError("Say what to look for with --text, as in --text polyp.")
    images, out, texts = list_images(inputs), absolute(destination), clean_prompts(texts)
    names = output_names(dict.fromkeys(images, texts))
    refuse_to_overwrite(
        [folder / name for folder in (out, out / "overlays") for name in names.values()], images
    )
    attributor, outcome = Attributor(load_recipe("vilmedsam", overrides)), Outcome()
    attributor.expect(texts)

    for path, image in track(outcome.readable(images), len(images), "Attributing"):
        square, preview = clip_square(image), thumbnail(image, OVERLAY_PIXELS)
        for text in texts:
            values = unpad_map(attributor(square, text), image.height, image.width, image.size)
            write_png(out / names[path, text], Image.fromarray(np.rint(255 * values).astype(np.uint8)))
            write_png(out / "overlays" / names[path, text], draw_heat(preview, values))
            outcome.written += 1
    return outcome
