"""What `predict` and `attribute` share: reading this process's images, and writing what became of them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from etils import epath
from PIL import Image

from medseg_jax.data.case import Case, Sample
from medseg_jax.data.problems import Problems
from medseg_jax.data.result_folder import MAIN, OVERLAYS, ResultFolder
from medseg_jax.data.samples import in_slices, map_samples
from medseg_jax.errors import UserError
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import track
from medseg_jax.runtime.threads import attempt, in_threads
from medseg_jax.storage.seals import write_nifti, write_png

T = TypeVar("T")


class Result(NamedTuple):
    """For one image and prompt. `layers` are masks, 8-bit maps or probabilities, by their subfolder."""

    layers: Mapping[str, np.ndarray]
    overlay: Callable[[], Image.Image]


@dataclasses.dataclass
class Outcome:
    written: int
    failures: list[str]


class ResultWriter:
    """This process's share of the `images`. An unreadable one is noted, and the rest go on."""

    def __init__(self, images: Sequence[Case], folder: ResultFolder) -> None:
        self._problems, self._folder = Problems(collect=True), folder
        self.cases = in_slices(cluster.own_share(images), self._problems)

    def read(self, convert: Callable[[Case, Sample], T]) -> Iterator[T]:
        """`convert` runs in threads, on each image and on each slice of a volume."""
        for item in map_samples(lambda case, read: attempt(lambda: convert(case, read())), self.cases):
            if isinstance(item, UserError):
                self._problems.report(str(item))
            else:
                yield item

    def write(
        self, items: Iterable[T], render: Callable[[T], tuple[Case, Mapping[str, Result]]], description: str
    ) -> Outcome:
        """`render` runs in threads, and gives a result per prompt. Returns the outcome of all processes."""

        def finish(item: T) -> tuple[Case, Mapping[str, Result]]:
            case, results = render(item)
            for prompt, result in results.items() if case.slice is None else ():
                self._write_image(case.image, prompt, result)
            return case, results

        written, done = 0, track(in_threads(finish, items), len(self.cases), description)
        for path, group in itertools.groupby(done, lambda pair: pair[0].image):
            cases, slices = zip(*group, strict=True)
            for prompt in slices[0] if cases[0].slice is not None else ():
                self._write_volume(path, prompt, [results[prompt] for results in slices])
            written += len(slices[0])
        counts, failures = zip(*cluster.gather((written, self._problems.found)), strict=True)
        return Outcome(sum(counts), list(dict.fromkeys(itertools.chain(*failures))))

    def _write_image(self, source: epath.Path, prompt: str, result: Result) -> None:
        for layer, values in result.layers.items():
            if values.dtype == bool:
                values = values * np.uint8(255)
            elif values.dtype.kind == "f":
                values = np.rint(values * 65535).astype(np.uint16)
            self._write_png(layer, source, prompt, Image.fromarray(values))
        self._write_png(OVERLAYS, source, prompt, result.overlay())

    def _write_volume(self, source: epath.Path, prompt: str, slices: Sequence[Result]) -> None:
        """The overlay shows the slice with the most in it."""
        from medseg_jax.data.formats.nifti import read_geometry

        geometry = read_geometry(source)
        for layer in slices[0].layers:
            values = np.stack([result.layers[layer] for result in slices])
            values = values.view(np.uint8) if values.dtype == bool else values
            encode = functools.partial(geometry.encode, values, compress=False)
            write_nifti(self._folder.path(layer, source, prompt), encode, self._folder.origin(source))
        fullest = max(slices, key=lambda result: result.layers[MAIN].sum())
        self._write_png(OVERLAYS, source, prompt, fullest.overlay())

    def _write_png(self, layer: str, source: epath.Path, prompt: str, image: Image.Image) -> None:
        write_png(self._folder.path(layer, source, prompt), image, self._folder.origin(source))
