"""What our TFDS builders share."""

import contextlib
import io
from typing import Any

import tensorflow_datasets as tfds
from etils import epath


class _Info(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """TFDS would ask its public bucket about a data set of this name."""


class OfflineBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes ArrayRecord files in the order of its examples, silently and without the network."""

    def __init__(self, data_dir: epath.Path) -> None:
        super().__init__(data_dir=data_dir, file_format="array_record")

    def describe(self, features: dict[str, Any], **details: Any) -> tfds.core.DatasetInfo:
        return _Info(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True, **details
        )

    def write(self) -> None:
        tfds.disable_progress_bar()
        with contextlib.redirect_stdout(io.StringIO()):
            self.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
