"""`medseg predict`."""

import collections
import dataclasses
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, PngImagePlugin

from medseg_jax.console import track
from medseg_jax.data.images import is_image, read_image
from medseg_jax.data.lookup import children, fold
from medseg_jax.data.prompt_table import prompts_from_table
from medseg_jax.errors import UserError
from medseg_jax.files import PathLike, absolute, write_atomically
from medseg_jax.report.overlays import draw_overlay, thumbnail
from medseg_jax.segmenter import Request, load, to_probabilities

# Written into every result, so that a later run can tell them from the user's own files.
_SIGNATURE = ("Software", "medseg-jax")
_OVERLAY_PIXELS = 1024


@dataclasses.dataclass(frozen=True)
class Outcome:
    written: int
    failures: list[str]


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
    images, out = _list_images(inputs), absolute(destination)
    prompts = prompts_from_table(absolute(table), images) if table else {}
    segmenter = load(run, overrides)
    if not table:
        prompts = dict.fromkeys(images, list(dict.fromkeys(texts)) or [segmenter.default_prompt()])

    names = _output_names(prompts)
    folders = [out, out / "overlays", *([out / "probabilities"] if probabilities else [])]
    _refuse_to_overwrite([folder / name for folder in folders for name in names.values()], images)
    segmenter.model.expect(prompt for _, prompt in names)
    failures: list[str] = []

    def requests() -> Iterator[Request]:
        for path in images:
            try:
                image = read_image(path)
            except UserError as error:
                failures.append(str(error))
                continue
            request, preview = segmenter.request(image, ""), thumbnail(image, _OVERLAY_PIXELS)
            yield from (request._replace(prompt=p, tag=(names[path, p], preview)) for p in prompts[path])

    written = 0
    for request, logits in track(
        segmenter.stream(requests(), segmenter.batch_size(len(names))), len(names), "Predicting"
    ):
        (name, preview), mask = request.tag, logits > 0
        _write_png(out / name, Image.fromarray(mask.astype(np.uint8) * 255))
        _write_png(out / "overlays" / name, draw_overlay(preview, mask))
        if probabilities:
            levels = np.rint(to_probabilities(logits) * 65535).astype(np.uint16)
            _write_png(out / "probabilities" / name, Image.fromarray(levels))
        written += 1
    return Outcome(written, failures)


def _list_images(inputs: Sequence[str]) -> list[epath.Path]:
    images: list[epath.Path] = []
    for name in inputs:
        # Only the folder is resolved: a link's own name is the one that the user knows.
        path = (
            absolute(name)
            if absolute(name).is_dir()
            else absolute(epath.Path(name).parent) / epath.Path(name).name
        )
        if not path.exists():
            raise UserError(f"{name} does not exist.")
        found = list(filter(is_image, children(path))) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{name} holds no PNG, JPEG, TIFF or BMP image. Subfolders are not searched.")
        images += found
    return list(dict.fromkeys(images))


def _output_names(prompts: Mapping[epath.Path, Sequence[str]]) -> dict[tuple[epath.Path, str], str]:
    """`<stem>.png`, in a folder per prompt if any image has several."""
    stems = _distinct_stems(list(prompts))
    folders = dict.fromkeys((prompt for texts in prompts.values() for prompt in texts), "")
    if any(len(texts) > 1 for texts in prompts.values()):
        for number, prompt in enumerate(folders, start=1):
            folders[prompt] = "-".join([str(number), *re.findall(r"\w+", prompt.lower())])[:50] + "/"
    return {(path, p): f"{folders[p]}{stems[path]}.png" for path, texts in prompts.items() for p in texts}


def _distinct_stems(paths: Sequence[epath.Path]) -> dict[epath.Path, str]:
    """Images that share a stem get their extension, then their folders, until all differ."""
    stems = {path: path.stem for path in paths}
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        counts = collections.Counter(map(fold, stems.values()))
        clashing = [path for path, stem in stems.items() if counts[fold(stem)] > 1]
        if not clashing:
            return stems
        stems |= {path: "_".join(path.parts[1:][-depth:]) for path in clashing}
    raise UserError(f"The masks of {clashing[0]} and {clashing[1]} would share a name. Rename one of them.")


def _refuse_to_overwrite(targets: Sequence[epath.Path], images: Sequence[epath.Path]) -> None:
    inputs = set(map(absolute, images))
    for target in targets:
        if target.exists() and (absolute(target) in inputs or not _is_earlier_result(target)):
            raise UserError(f"{target} exists and is not an earlier prediction. Choose another --out.")


def _is_earlier_result(path: epath.Path) -> bool:
    with path.open("rb") as file:
        return "\0".join(_SIGNATURE).encode() in file.read(128)


def _write_png(path: epath.Path, image: Image.Image) -> None:
    content, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_text(*_SIGNATURE)
    image.save(content, "PNG", pnginfo=info, compress_level=1)
    write_atomically(path, content.getvalue())
