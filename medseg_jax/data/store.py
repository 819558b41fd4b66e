"""Cases prepared once into a TFDS data set in the cache, keyed by their content and the preprocessing."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import filelock
import numpy as np
import PIL
import tensorflow_datasets as tfds
from etils import epath
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2

from medseg_jax.data.batch import Arrays, Rows, stack
from medseg_jax.data.case import Case
from medseg_jax.data.prepared_case import (
    PackedMask,
    Summary,
    decode_summaries,
    encode_summaries,
    prepare_each,
)
from medseg_jax.data.preprocessing import Preprocessing
from medseg_jax.data.records import InMemory
from medseg_jax.data.samples import digests_of, picture_of
from medseg_jax.data.tfds.builders import OfflineBuilder
from medseg_jax.runtime import cluster
from medseg_jax.storage import cache
from medseg_jax.storage.code import code_fingerprint, source_fingerprint
from medseg_jax.storage.files import is_local, write_atomically
from medseg_jax.storage.hashes import fingerprint

_SPLIT, _SUMMARIES = "cases", "summaries.bin"
# Unpacking would be most of a read. Larger images go to slower models, and would fill the cache.
_LARGEST_UNCOMPRESSED_BYTES = 2**20
_LARGEST_KEPT_BYTES = 2**29
_READING_CODE = source_fingerprint("medseg_jax.data"), PIL.__version__


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    """A case and its row in a store. The digests identify its files by their content."""

    case: Case
    image_digest: str
    truth_digest: str
    store: "Store | Sequence[tuple[Arrays, PackedMask]]"
    row: int
    summary: Summary = dataclasses.field(default=Summary(), compare=False)

    def read(self) -> tuple[Arrays, PackedMask]:
        """The model's inputs with the resized `mask`, and the truth at the image's own size."""
        return self.store[self.row]

    def has_truth(self) -> bool:
        """Whether anything is left of its mask at the model's size."""
        return self.summary.has_truth

    def picture(self) -> Image.Image:
        """The image at its own size, windowed to 8-bit RGB."""
        return picture_of(self.case).image


class Store:
    """Prepared cases in an entry of the cache, which it fills if need be, and holds while it lives.

    A small store keeps its examples in memory, once they are read.
    """

    def __init__(self, entry: epath.Path, cases: Sequence[Case], preprocessing: Preprocessing) -> None:
        cache.hold(entry, self)
        # Jobs that start together, as in a sweep, wait for the first one's result.
        with filelock.FileLock(entry / ".lock") if is_local(entry) else contextlib.nullcontext():
            builder = PreparedCases(cases, preprocessing, entry)
            if not builder.is_prepared():
                builder.write()
                cache.trim()
        builder.cases = ()  # TFDS never lets go of a builder.
        self._records, self._layout = builder.raw_records(_SPLIT, self), preprocessing.layout()
        self.summaries = decode_summaries((entry / _SUMMARIES).read_bytes(), len(cases))
        is_small = _fit_in_memory(len(self._records), preprocessing)
        self._kept: dict[int, tuple[Arrays, PackedMask]] | None = {} if is_small else None

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> tuple[Arrays, PackedMask]:
        if self._kept is None:
            return self._read(row)
        return self._kept.get(row) or self._kept.setdefault(row, self._read(row))

    def _read(self, row: int) -> tuple[Arrays, PackedMask]:
        # TFDS's own decoding would hold the GIL three times as long.
        features = tf_example_pb2.Example.FromString(self._records[row]).features.feature

        def content(name: str) -> bytes:
            return features[name].bytes_list.value[0]

        arrays: Arrays = {
            name: np.frombuffer(content(f"arrays/{name}"), dtype).reshape(shape)
            for name, (shape, dtype) in self._layout.items()
        }
        height, width = features["shape"].int64_list.value
        spacing = tuple(np.frombuffer(content("spacing"), np.float64).tolist())
        return arrays, PackedMask(content("truth"), height, width, spacing or None, content("ignored"))


class PreparedCases(OfflineBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Prompts and splits stay outside, so changing them prepares nothing again."""

    name = "prepared_cases"
    VERSION = tfds.core.Version("2.2.0")

    def __init__(self, cases: Sequence[Case], preprocessing: Preprocessing, data_dir: epath.Path) -> None:
        self.cases, self._preprocessing, self._entry = cases, preprocessing, data_dir
        super().__init__(data_dir)

    def writer_options(self) -> str:
        is_small = _example_bytes(self._preprocessing) <= _LARGEST_UNCOMPRESSED_BYTES
        return super().writer_options() + (",uncompressed" if is_small else "")

    def _info(self) -> tfds.core.DatasetInfo:
        arrays = {
            name: tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")
            for name, (shape, dtype) in self._preprocessing.layout().items()
        }
        shape = tfds.features.Tensor(shape=(2,), dtype=np.int64)
        texts = dict.fromkeys(("truth", "ignored", "spacing"), np.str_)
        return self.describe({"arrays": arrays, "shape": shape, **texts})

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Iterator]:
        return {_SPLIT: self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        summaries = []
        for row, (arrays, truth, summary) in enumerate(prepare_each(self.cases, self._preprocessing)):
            summaries.append(summary)
            shape, spacing = (truth.height, truth.width), np.array(truth.spacing or (), np.float64).tobytes()
            masks = {"truth": truth.bits, "ignored": truth.ignored_bits}
            yield row, {"arrays": arrays, "shape": shape, "spacing": spacing, **masks}
        write_atomically(self._entry / _SUMMARIES, encode_summaries(summaries))


def first_prompts(examples: Sequence[Example]) -> list[str]:
    return [example.case.prompt for example in examples]


def rows_of(examples: Sequence[Example], prompts: Sequence[str]) -> Rows:
    arrays = stack([example.read()[0] for example in examples])
    return Rows(arrays, prompts, [example.case.model_settings for example in examples])


def prepare(cases: Sequence[Case], preprocessing: Preprocessing) -> list[Example]:
    """The cases as examples, from the cache if the same code prepared the same files before.

    A user's arrays stay off the disk if they fit in memory. A collective: every process must call it.
    """
    if all(isinstance(case.source, InMemory) for case in cases) and _fit_in_memory(len(cases), preprocessing):
        prepared, digests = list(prepare_each(cases, preprocessing)), digests_of(cases)
        rows = [(arrays, truth) for arrays, truth, _ in prepared]
        return [Example(case, *digests[row], rows, row, prepared[row][2]) for row, case in enumerate(cases)]
    # The leader goes first. The others then find its result, unless each host has a cache of its own.
    digests = [(image, truth) for image, truth in cluster.from_leader(lambda: digests_of(cases))]
    views = [(case.window, case.ignore, bool(case.attribution)) for case in cases]
    key = fingerprint(_READING_CODE, code_fingerprint(preprocessing, with_own_code=True), digests, views)
    open_store = functools.cache(lambda: Store(cache.claim(f"data-{key}"), cases, preprocessing))
    cluster.from_leader(lambda: len(open_store()))
    store = open_store()
    return [Example(case, *digests[row], store, row, store.summaries[row]) for row, case in enumerate(cases)]


def _fit_in_memory(count: int, preprocessing: Preprocessing) -> bool:
    return count * _example_bytes(preprocessing) <= _LARGEST_KEPT_BYTES


def _example_bytes(preprocessing: Preprocessing) -> int:
    return sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in preprocessing.layout().values())
