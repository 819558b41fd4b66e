"""From images and prompts on the command line to the names of their results."""

import collections
import os
import re
from collections.abc import Mapping, Sequence

from etils import epath

from medseg_jax.data.formats.images import IMAGE_SUFFIXES, KINDS, is_volume, stem_of
from medseg_jax.data.formats.tables import clean_prompt
from medseg_jax.data.lookup import fold, images_in
from medseg_jax.errors import UserError
from medseg_jax.storage.files import PathLike, absolute

OVERLAY_PIXELS = 1024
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
