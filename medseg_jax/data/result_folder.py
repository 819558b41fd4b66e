"""A folder of masks or maps. It holds the results of one job, and for each image one set of prompts."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.outputs import file_name, output_names
from medseg_jax.errors import UserError
from medseg_jax.runtime.console import say
from medseg_jax.runtime.threads import in_threads
from medseg_jax.storage.files import names_in
from medseg_jax.storage.seals import (
    Origin,
    carries_seal,
    difference,
    objection,
    origin_of,
    refusal,
    require_replaceable,
)

MAIN, OVERLAYS, PROBABILITIES = "", "overlays", "probabilities"
_PROMPT_FOLDER = re.compile(r"\d+(-[^.]*)?")


class ResultFolder:
    """Where each result goes, and what it comes from. Images are known by their content."""

    def __init__(
        self,
        out: epath.Path,
        cases: Sequence[Case],
        prompts: Mapping[epath.Path, Sequence[str]],
        spell_prompts: bool,
        job: Origin,
    ) -> None:
        self._out, self._prompts, self._job = out, prompts, job
        self._maps = {case.image: case.attribution for case in cases}
        self._names = output_names(prompts, spell_prompts)
        self.origin = functools.cache(self._origin)

    def path(self, layer: str, image: epath.Path, prompt: str) -> epath.Path:
        name = self._names[image, prompt]
        return self._out / layer / (name if layer == OVERLAYS else file_name(image, name))

    def require_room(self, *layers: str) -> None:
        """Refuse to replace what must stay, and to write beside results that would then seem to be ours."""
        if self._out.is_file():
            raise UserError(f"{self._out} is a file. Give a folder as `out`.")
        folders = dict(_listings(self._out))
        images = {_stem(name.rpartition("/")[2]): image for (image, _), name in self._names.items()}

        def check_target(key: tuple[epath.Path, str]) -> None:
            for path in (self.path(layer, *key) for layer in (*layers, OVERLAYS)):
                if path.exists():
                    require_replaceable(path, self.origin(key[0]))

        def check_neighbour(path: epath.Path) -> None:
            found, image = origin_of(path), images.get(_stem(path.name))
            if found and found.has_source:
                own = self.origin(image) if image else found._replace(job=self._job.job)
                if reason := difference(found, own):
                    raise refusal(path, reason)

        if any(folders.values()):
            list(in_threads(check_target, self._names))
        targets = {self.path(layer, *key) for key in self._names for layer in (*layers, OVERLAYS)}
        for folder, names in folders.items():
            # One result speaks for the job of all, so a large folder takes no longer than a small one.
            first = next((name for name in names if _is_result(folder / name)), None)
            namesakes = (name for name in names if name == first or _stem(name) in images)
            list(in_threads(check_neighbour, {folder / name for name in namesakes} - targets))

    def _origin(self, image: epath.Path) -> Origin:
        files = filter(None, (image, self._maps[image]))
        return self._job.answering(list(map(_content_of, files)), list(self._prompts[image]))


def without_results(images: Sequence[epath.Path], out: epath.Path) -> list[epath.Path]:
    """A job may have written among its images. A mask that has lost its seal still has its overlay."""

    has_overlays = functools.cache(lambda folder: (folder / OVERLAYS).is_dir())

    def is_ours(path: epath.Path) -> bool:
        if not carries_seal(path.name):
            return False
        if _is_result(path) and (out in path.parents or not objection(path)):
            return True
        return has_overlays(path.parent) and _is_result(path.parent / OVERLAYS / f"{stem_of(path)}.png")

    scans = [path for path, ours in zip(images, in_threads(is_ours, images), strict=True) if not ours]
    if not scans:
        raise UserError(f"{images[0]} is an earlier result, not a scan. Name the images to work on.")
    if len(scans) < len(images):
        say(f"Earlier results among the images, which are passed over: {len(images) - len(scans)}.")
    return scans


def _listings(out: epath.Path) -> Iterator[tuple[epath.Path, list[str]]]:
    """Each folder that results may be in, with the names that could be theirs."""
    for layer in (out, out / OVERLAYS, out / PROBABILITIES):
        names = names_in(layer)
        yield layer, list(filter(carries_seal, names))
        for folder in (layer / name for name in names if _PROMPT_FOLDER.fullmatch(name)):
            if OVERLAYS not in (inner := names_in(folder)):  # Or else it was the `out` of another job.
                yield folder, list(filter(carries_seal, inner))


def _stem(name: str) -> str:
    """Without making a path, which is slow."""
    return name.removesuffix(".gz").rpartition(".")[0]


def _is_result(path: epath.Path) -> bool:
    return (found := origin_of(path)) is not None and found.has_source


def _content_of(path: epath.Path) -> str | None:
    """A file that cannot be read is reported when it is decoded."""
    with contextlib.suppress(OSError):
        if path.is_file():
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
            return digest.hexdigest()
    return None
