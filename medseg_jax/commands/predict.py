"""`medseg predict`."""

from collections.abc import Iterator, Mapping, Sequence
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
from medseg_jax.data.case import Case
from medseg_jax.data.images import read_image
from medseg_jax.data.layouts.folders import attribution_of
from medseg_jax.data.lookup import ImageFinder
from medseg_jax.data.prompt_table import prompts_from_table
from medseg_jax.errors import UserError
from medseg_jax.files import PathLike, absolute
from medseg_jax.report.overlays import draw_overlay, thumbnail
from medseg_jax.segmenter import Request, load, to_probabilities


def predict(
    run: PathLike,
    inputs: Sequence[str],
    texts: Sequence[str],
    table: str | None,
    destination: PathLike,
    probabilities: bool,
    overrides: Mapping[str, Any],
) -> Outcome:
    """Write a mask for each image and prompt. An unreadable image is reported, and the rest go on."""
    if texts and table:
        raise UserError("Give either --text or --prompts, not both.")
    images, out, finder = list_images(inputs), absolute(destination), ImageFinder()
    texts = clean_prompts(texts)
    prompts = prompts_from_table(absolute(table), images) if table else {}
    segmenter = load(run, overrides)
    # A prompt that is given wins over a ready-made map.
    maps = {path: None if texts or table else attribution_of(path, finder) for path in images}
    cases = [Case(path.stem, path, (), attribution=maps[path]) for path in images]
    if not table:
        prompts = {c.image: texts or [segmenter.default_prompt(c)] for c in cases}

    names = output_names(prompts)
    folders = [out, out / "overlays", *([out / "probabilities"] if probabilities else [])]
    refuse_to_overwrite([folder / name for folder in folders for name in names.values()], images)
    segmenter.model.expect(
        p for case in cases if segmenter.model.reads_prompt(case) for p in prompts[case.image]
    )
    outcome = Outcome()

    def requests() -> Iterator[Request]:
        for path, image in outcome.readable(images):
            attribution = read_image(given) if (given := maps[path]) else None
            yield segmenter.request(
                image, prompts[path], (path, thumbnail(image, OVERLAY_PIXELS)), attribution
            )

    results = segmenter.stream(requests(), segmenter.batch_size(len(images)))
    for request, all_logits in track(results, len(images), "Predicting"):
        path, preview = request.tag
        for prompt, logits in zip(request.prompts, all_logits, strict=True):
            name, mask = names[path, prompt], logits > 0
            write_png(out / name, Image.fromarray(mask.astype(np.uint8) * 255))
            write_png(out / "overlays" / name, draw_overlay(preview, mask))
            if probabilities:
                levels = np.rint(to_probabilities(logits) * 65535).astype(np.uint16)
                write_png(out / "probabilities" / name, Image.fromarray(levels))
            outcome.written += 1
    return outcome
