"""Any layout as a TFDS data set that needs none of its files any more."""

import collections
import io
import json
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from PIL import Image

from medseg_jax.config.settings import DataSettings
from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import Spacing, read_content
from medseg_jax.data.formats.split_names import UNSPLIT
from medseg_jax.data.samples import digests_of, map_samples
from medseg_jax.data.tfds.builders import OfflineBuilder
from medseg_jax.data.tfds.reading import INDEX_FILE, INDEX_VERSION
from medseg_jax.runtime.console import track

VERSION = "1.0.0"
_SPLITS = {"train": "train", "val": "validation", "test": "test", None: UNSPLIT}
# Of a JPEG that holds nothing but upright pixels.
_PLAIN_JPEG = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "progressive", "progression"}
_DESCRIPTION = """Medical images with binary masks and prompts, prepared by medseg-jax.

Images are upright 8-bit RGB at their own size, and masks are 0 or 1. `spacing` is in millimetres between
rows, columns and slices, and 0 where unknown. `slice` is the index in a volume, or -1.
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
        self._has_maps, self._deep = any(case.attribution for case in cases), False
        self._spacings: dict[int, Spacing | None] = {}
        super().__init__(data_dir)

    def _write_files(self, folder: epath.Path) -> None:
        super()._write_files(folder)
        index = {
            "format_version": INDEX_VERSION,
            "label": self._settings.label,
            "window": self._settings.window,
            "deep": self._deep,
            "levels": list(self._prompts),
            "cases": list(self._entries()),
        }
        (folder / INDEX_FILE).write_text(json.dumps(index))

    def _entries(self) -> Iterator[dict[str, Any]]:
        """The index of the written cases, in their first order."""
        folders = {posixpath.dirname(os.fspath(case.image)) for case in self._cases}
        common = posixpath.commonprefix([f"{folder}/" for folder in folders]).rpartition("/")[0]
        rows: collections.Counter[str | None] = collections.Counter()
        for index, (case, digests) in enumerate(zip(self._cases, digests_of(self._cases), strict=True)):
            yield {
                "name": case.name,
                "file": os.fspath(case.image).removeprefix(common).lstrip("/"),
                "split": _SPLITS[case.split],
                "row": rows[case.split],
                "prompts": {level: wordings[index] for level, wordings in self._prompts.items()},
                "patient": case.patient,
                "label": case.label,
                "slice": case.slice,
                "spacing": self._spacings[id(case)],
                "attribution": case.attribution is not None,
                "digests": digests,
            }
            rows[case.split] += 1

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "mask": tfds.features.Image(shape=(None, None, 1), use_colormap=True),
            **{key: tfds.features.Text() for key in ("text", "name", "patient")},
            "spacing": tfds.features.Tensor(shape=(3,), dtype=np.float32),
            "slice": np.int32,
            **({"attribution": tfds.features.Image(shape=(None, None, 3))} if self._has_maps else {}),
        }
        return self.describe(features, description=_DESCRIPTION, supervised_keys=("image", "mask"))

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Iterator]:
        parts = {name: [c for c in self._cases if c.split == split] for split, name in _SPLITS.items()}
        return {name: self._generate_examples(name, cases) for name, cases in parts.items() if cases}

    def _generate_examples(self, name: str, cases: Sequence[Case]) -> Iterator[tuple[int, dict[str, Any]]]:
        yield from enumerate(track(map_samples(self._record, cases), len(cases), f"Preparing {name}"))

    def _record(self, case: Case, read: Callable[[], Sample]) -> dict[str, Any]:
        picture, truth, attribution = read()
        self._spacings[id(case)] = picture.spacing
        if picture.deep:
            self._deep = True
        return {
            "image": _plain_jpeg(case, picture.image) or _png(picture.image),
            "mask": _png(Image.fromarray(truth.astype(np.uint8))),
            "text": case.prompt,
            "name": case.name,
            "patient": case.patient or "",
            "spacing": np.array((*(picture.spacing or ()), 0, 0, 0)[:3], np.float32),
            "slice": -1 if case.slice is None else case.slice,
            **({"attribution": _png(attribution or Image.new("RGB", (1, 1)))} if self._has_maps else {}),
        }


def _plain_jpeg(case: Case, image: Image.Image) -> bytes | None:
    """The file itself, where it is a tenth of a PNG's size and has no metadata to give away."""
    plain = image.format == "JPEG" and image.info.keys() - {"16-bit colour"} <= _PLAIN_JPEG
    markers = {marker for marker, _ in getattr(image, "applist", ())}
    return read_content(case.image) if plain and markers <= {"APP0"} and not case.source else None


def _png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    # Through an array, so that no profile or other metadata of the file comes along.
    Image.fromarray(np.asarray(image)).save(content, "PNG", compress_level=1)
    return content.getvalue()
