"""From images and prompts on the command line to the names of their results."""

import collections
import io
import os
import re
from collections.abc import Mapping, Sequence

from etils import epath
from PIL import Image, PngImagePlugin

from medseg_jax.data.formats.images import IMAGE_SUFFIXES, KINDS, is_volume, stem_of
from medseg_jax.data.formats.tables import clean_prompt
from medseg_jax.data.lookup import fold, images_in
from medseg_jax.errors import UserError
from medseg_jax.runtime.threads import attempt
from medseg_jax.storage.files import PathLike, absolute, write_atomically
from medseg_jax.storage.hashes import fingerprint

OVERLAY_PIXELS = 1024
# Written into every result, so that a later run can tell them from the user's own files.
_SOFTWARE = "medseg-jax"
# The name of the PNG for each image and prompt.
Names = Mapping[tuple[epath.Path, str], str]


def list_images(inputs: Sequence[PathLike]) -> list[epath.Path]:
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
        found = images_in(path) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{name} holds no {KINDS} image. Subfolders are not searched.")
        images += found
    return list(dict.fromkeys(images))


def clean_prompts(texts: Sequence[str]) -> list[str]:
    for text in texts:
        if text.lower().endswith(IMAGE_SUFFIXES) or ("/" in text and os.path.isdir(text)):
            raise UserError(f"--text took {text} as a prompt. Name all images before --text.")
    return list(dict.fromkeys(clean_prompt(text, "--text") for text in texts))


def output_names(prompts: Mapping[epath.Path, Sequence[str]], spell_prompts: bool) -> Names:
    """`<stem>.png`. If any image has several prompts, the result of an image's first is in `1/`, and so on.

    With `spell_prompts`, a folder's name goes on with its prompt's words. That is not for a report's text.
    """
    stems, has_folders = _distinct_stems(list(prompts)), any(len(texts) > 1 for texts in prompts.values())

    def folder(number: int, prompt: str) -> str:
        words = re.findall(r"\w+", prompt.lower()) if spell_prompts else []
        return "-".join([str(number), *words])[:50] + "/" if has_folders else ""

    return {
        (path, prompt): f"{folder(number, prompt)}{stems[path]}.png"
        for path, texts in prompts.items()
        for number, prompt in enumerate(texts, start=1)
    }


def without_folders(name: str) -> str:
    """For what gets passed on. A record may be named by its whole path, on any system."""
    return re.split(r"[/\\]", name)[-1] if re.match(r"[/\\]|~/|\w+:[/\\]", name) else name


def file_name(source: epath.Path, name: str) -> str:
    """The result of a volume is a volume, with the same extension."""
    extension = source.name[len(stem_of(source)) :].lower()
    return name.removesuffix(".png") + extension if is_volume(source) else name


def signature(source: epath.Path | None) -> str:
    """Tells the results of `a/scan.png` from those of `b/scan.png`, in too few digits to spell a path."""
    return _SOFTWARE if source is None else f"{_SOFTWARE} {fingerprint(str(source))[:6]}"


def _distinct_stems(paths: Sequence[epath.Path]) -> dict[epath.Path, str]:
    """Images that share a stem get their extension, then their folders, until all differ."""
    stems = {path: stem_of(path) for path in paths}
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        counts = collections.Counter(map(fold, stems.values()))
        clashing = [path for path, stem in stems.items() if counts[fold(stem)] > 1]
        if not clashing:
            return stems
        stems |= {path: "_".join(path.parts[1:][-depth:]) for path in clashing}
    raise UserError(f"The masks of {clashing[0]} and {clashing[1]} would share a name. Rename one of them.")


def refuse_to_overwrite(
    targets: Mapping[epath.Path, epath.Path | None], images: Sequence[epath.Path]
) -> None:
    """Only an earlier result of the same source may be replaced."""
    inputs = set(map(absolute, images))
    for target, source in targets.items():
        if target.exists() and (absolute(target) in inputs or not _is_signed(target, signature(source))):
            whose = f" of {source}" if source else ""
            raise UserError(f"{target} exists and is not an earlier result{whose}. Choose another --out.")


def _is_signed(path: epath.Path, text: str) -> bool:
    if is_volume(path):
        from medseg_jax.data.formats.nifti import read_geometry

        geometry = attempt(lambda: read_geometry(path))
        return not isinstance(geometry, UserError) and geometry.header["descrip"] == text.encode()
    with path.open("rb") as file:
        return f"Software\0{text}".encode() in file.read(128)


def write_png(path: epath.Path, image: Image.Image, source: epath.Path | None = None) -> None:
    content, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_text("Software", signature(source))
    image.save(content, "PNG", pnginfo=info, compress_level=1)
    write_atomically(path, content.getvalue())
