"""What our TFDS builders share."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath
from tensorflow_datasets.core import constants

from medseg_jax.storage.cache import local_copy
from medseg_jax.storage.files import is_local, staged_folder

_FORMAT = tfds.core.FileFormat.ARRAY_RECORD


class _Info(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """TFDS would ask its public bucket about a data set of this name."""


class OfflineBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes ArrayRecord files in the order of its examples, without the network."""

    def __init__(self, data_dir: epath.Path) -> None:
        super().__init__(data_dir=data_dir, file_format=_FORMAT)

    def describe(self, features: dict[str, Any], **details: Any) -> tfds.core.DatasetInfo:
        return _Info(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True, **details
        )

    def writer_options(self) -> str:
        """ArrayRecord's. These are the ones that TFDS uses: each record is compressed by itself."""
        return "group_size:1"

    def write(self) -> None:
        """Whole or not at all, and a record at a time.

        TFDS's own `download_and_prepare` holds a whole split in memory when it is told not to shuffle.
        """
        # Staged on a disk, because ArrayRecord writes nowhere else.
        with staged_folder(self.data_path, last=constants.DATASET_INFO_FILENAME) as folder:
            self._write_files(folder)

    def raw_records(self, split: str, reader: object) -> Sequence[bytes]:
        """From a bucket, through a local copy: each record would cost a request, in every epoch."""
        is_here = is_local(self.data_path)
        builder = self if is_here else tfds.builder_from_directory(local_copy(self.data_path, reader))
        return builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)

    def _write_files(self, folder: epath.Path) -> None:
        generators = self._split_generators(None).items()
        self.info.set_splits(tfds.core.SplitDict([self._write_split(folder, *item) for item in generators]))
        self.info.write_to_directory(folder)

    def _write_split(
        self, folder: epath.Path, name: str, examples: Iterable[tuple[int, dict[str, Any]]]
    ) -> tfds.core.SplitInfo:
        template = tfds.core.ShardedFileTemplate(
            data_dir=self.data_path, dataset_name=self.name, split=name, filetype_suffix=_FORMAT.file_suffix
        )
        path = folder / template.sharded_filepath(shard_index=0, num_shards=1).name
        sizes = []
        with contextlib.closing(ArrayRecordWriter(os.fspath(path), self.writer_options())) as writer:
            for _, example in examples:
                record = self.info.features.serialize_example(example)
                sizes.append(len(record))
                writer.write(record)
        return tfds.core.SplitInfo(name, [len(sizes)], sum(sizes), template)
