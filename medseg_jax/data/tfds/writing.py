"""Any layout as a TFDS data set that needs none of its files any more."""

import collections
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from jaxtyping import UInt8
from PIL import Image

from medseg_jax.config.settings import DataSettings
from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import Spacing, read_content
from medseg_jax.data.formats.split_names import UNSPLIT
from medseg_jax.data.outputs import without_folders
from medseg_jax.data.pseudonyms import pseudonyms_of
from medseg_jax.data.samples import digests_of, map_samples
from medseg_jax.data.tfds.builders import OfflineBuilder
from medseg_jax.data.tfds.reading import INDEX_FILE, INDEX_VERSION
from medseg_jax.runtime.console import track

T = TypeVar("T")
VERSION = "1.0.0"
_SPLITS = {"train": "train", "val": "validation", "test": "test", None: UNSPLIT}
# Of a JPEG that holds nothing but upright pixels.
_PLAIN_JPEG = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "progressive", "progression"}
_DESCRIPTION = """Medical images with binary masks and prompts, prepared by medseg-jax.

Images are upright 8-bit RGB at their own size, and masks are 0 or 1. `spacing` is in millimetres between
rows, columns and slices, and 0 where unknown. `slice` is the index in a volume, or -1.
Any `ignored` is 1 where a pixel counts for nothing.
The terms of the original data apply."""


class PreparedDataSet(OfflineBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Images are stored at their own size, so that any model can use them."""

    VERSION = tfds.core.Version(VERSION)

    def __init__(
        self,
        name: str,
        cases: Sequence[Case],
        prompts: Mapping[str, Sequence[tuple[str, ...]]],
        settings: DataSettings,
        data_dir: epath.Path,
    ) -> None:
        """`prompts` has the cases' wordings for each level."""
        self.name, self._cases, self._prompts, self._settings = name, cases, prompts, settings
        self._has_maps = any(case.attribution for case in cases)
        self._deep = cases[0].window == "robust"  # That rule stretches 8-bit images too.
        self._spacings: dict[int, Spacing | None] = {}
        self._files = _short_paths([case.image for case in cases])
        self._pseudonyms = pseudonyms_of(case.patient for case in cases)
        super().__init__(data_dir)

    def _write_files(self, folder: epath.Path) -> None:
        super()._write_files(folder)
        index = {
            "format_version": INDEX_VERSION,
            "label": self._settings.label,
            "ignore": self._settings.ignore,
            "window": self._cases[0].window,
            "deep": self._deep,
            "levels": list(self._prompts),
            "cases": list(self._entries()),
        }
        (folder / INDEX_FILE).write_text(json.dumps(index))

    def _entries(self) -> Iterator[dict[str, Any]]:
        """The index of the written cases, in their first order."""
        rows: collections.Counter[str | None] = collections.Counter()
        for index, (case, digests) in enumerate(zip(self._cases, digests_of(self._cases), strict=True)):
            yield {
                "name": without_folders(case.name),
                "file": self._files[str(case.image)],
                "split": _SPLITS[case.split],
                "row": rows[case.split],
                "prompts": {level: wordings[index] for level, wordings in self._prompts.items()},
                "patient": self._patient_of(case),
                "pseudonym": self._pseudonyms.get(case.patient or ""),
                "label": case.label,
                "slice": case.slice,
                "spacing": self._spacings[id(case)],
                "attribution": case.attribution is not None,
                "digests": digests,
            }
            rows[case.split] += 1

    def _patient_of(self, case: Case) -> str | None:
        """One whom only DICOM headers identify is named after a file."""
        return case.patient and re.sub(r"(/|\w+://).*", lambda m: self._files.get(m[0], m[0]), case.patient)

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "mask": tfds.features.Image(shape=(None, None, 1), use_colormap=True),
            **{key: tfds.features.Text() for key in ("text", "name", "patient")},
            "spacing": tfds.features.Tensor(shape=(3,), dtype=np.float32),
            "slice": np.int32,
            **({"attribution": tfds.features.Image(shape=(None, None, 3))} if self._has_maps else {}),
            **({"ignored": tfds.features.Image(shape=(None, None, 1))} if self._settings.ignore else {}),
        }
        return self.describe(features, description=_DESCRIPTION, supervised_keys=("image", "mask"))

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Iterator]:
        parts = {name: [c for c in self._cases if c.split == split] for split, name in _SPLITS.items()}
        parts = {name: cases for name, cases in parts.items() if cases}
        # One pass, so that the splits' labels are compared. That happens as the last split exhausts it.
        ordered = list(itertools.chain(*parts.values()))
        records = iter(track(map_samples(self._record, ordered), len(ordered), "Preparing"))
        counts = [*map(len, parts.values())][:-1]
        return {name: self._generate_examples(records, n) for name, n in itertools.zip_longest(parts, counts)}

    def _generate_examples(self, records: Iterator[T], count: int | None) -> Iterator[tuple[int, T]]:
        return enumerate(itertools.islice(records, count))

    def _record(self, case: Case, read: Callable[[], Sample]) -> dict[str, Any]:
        sample = read()
        picture, attribution = sample.picture, sample.attribution
        ignored = np.zeros_like(sample.truth) if sample.ignored is None else sample.ignored
        self._spacings[id(case)] = picture.spacing
        if picture.deep:
            self._deep = True
        return {
            "image": _plain_jpeg(case, picture.image) or _png(picture.image),
            "mask": _png(sample.truth.astype(np.uint8)),
            "text": case.prompt,
            "name": without_folders(case.name),
            "patient": self._patient_of(case) or "",
            "spacing": np.array((*(picture.spacing or ()), 0, 0, 0)[:3], np.float32),
            "slice": -1 if case.slice is None else case.slice,
            **({"attribution": _png(attribution or Image.new("RGB", (1, 1)))} if self._has_maps else {}),
            **({"ignored": _png(ignored.astype(np.uint8))} if self._settings.ignore else {}),
        }


def _short_paths(paths: Sequence[epath.Path]) -> dict[str, str]:
    """Folders are numbered, since their names can be a ward's or a patient's."""
    numbers = {folder: n for n, folder in enumerate(dict.fromkeys(path.parent for path in paths), start=1)}
    return {str(p): f"{numbers[p.parent]}/{p.name}" if len(numbers) > 1 else p.name for p in paths}


def _plain_jpeg(case: Case, image: Image.Image) -> bytes | None:
    """The file itself, where it is a tenth of a PNG's size and has no metadata to give away."""
    plain = image.format == "JPEG" and image.info.keys() <= _PLAIN_JPEG
    markers = {marker for marker, _ in getattr(image, "applist", ())}
    return read_content(case.image) if plain and markers <= {"APP0"} and not case.source else None


def _png(image: Image.Image | UInt8[np.ndarray, "h w"]) -> bytes:
    content = io.BytesIO()
    # Through an array, so that no profile or other metadata of the file comes along.
    Image.fromarray(np.asarray(image)).save(content, "PNG", compress_level=1)
    return content.getvalue()
