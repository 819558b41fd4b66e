"""One split's records, and the samples in them."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from jaxtyping import Bool
from PIL import Image
from tensorflow_datasets.core import example_parser

from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import DecodedImage, Spacing, array_to_rgb, decode_picture
from medseg_jax.data.formats.intensity import Window, naming
from medseg_jax.data.formats.mask_layers import layer_of
from medseg_jax.data.samples import mask_of
from medseg_jax.errors import UserError
from medseg_jax.storage.cache import local_copy

# The features that may play each role, the likeliest first.
_ARRAYS = {
    "image": ("image", "img", "scan"),
    "mask": ("mask", "segmentation_mask", "segmentation", "label", "labels", "annotation", "ground_truth"),
    "attribution": ("attribution",),
    "ignored": ("ignored",),
}
WORDS = {
    "text": ("text", "prompt", "prompts", "caption", "description", "report"),
    "name": ("name", "file_name", "filename", "image/filename", "image_id", "id"),
    "patient": ("patient", "patient_id", "subject", "subject_id"),
}
_REMEDY = "Copy or prepare the data set again."


class Split:
    """One split's records, by the roles of their features. Images stay encoded."""

    def __init__(self, builder: tfds.core.DatasetBuilder, name: str, folder: epath.Path) -> None:
        """Messages name `folder`, of which the builder may be reading a copy."""
        self._features = builder.info.features
        features = self._features if isinstance(self._features, tfds.features.FeaturesDict) else {}
        keys = {key.lower(): key for key in features}
        arrays = {k: key for k, key in keys.items() if _is_picture(features[key])}
        self._roles = {
            role: pool[found[0]]
            for roles, pool in ((_ARRAYS, arrays), (WORDS, keys))
            for role, names in roles.items()
            if (found := [name for name in names if name in pool])
        }
        if not {"image", "mask"} <= self._roles.keys():
            raise UserError(
                f"{folder} has the features {', '.join(keys.values())}. It needs an `image` and a "
                "`mask`, each an image or an array."
            )
        specifications = self._features.get_serialized_info()
        self._parser = example_parser.ExampleParserNp({k: specifications[k] for k in self._roles.values()})
        self._name = f"The {name} split of {folder}"
        with self._reading():
            self._records = _raw_records(builder, name, folder)
        local_copy(folder, self)  # Its files are opened only when they are read.

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> dict[str, Any]:
        with self._reading():
            record = self._records[row]
        parsed = self._parser.parse_example(record)
        return {role: self._decode(self._features[key], parsed[key]) for role, key in self._roles.items()}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # ArrayRecord has no error of its own for a checksum that fails.
            cause = str(error).partition(":")[0]
            raise UserError(f"{self._name} is damaged ({cause}). {_REMEDY}") from error

    @staticmethod
    def _decode(feature: tfds.features.FeatureConnector, value: Any) -> Any:
        # Our own decoder keeps palettes and 16 bits. TFDS packs floats into the four channels of a PNG.
        if isinstance(feature, tfds.features.Image) and feature.np_dtype != np.float32:
            return value
        if isinstance(feature, tfds.features.ClassLabel):
            return feature.int2str(value)
        return feature.decode_example_np(value) if _is_picture(feature) else value


@dataclasses.dataclass(frozen=True, slots=True)
class ForeignRecord:
    """Its image and mask are read as files would be."""

    split: Split
    row: int
    digests: tuple[str, str]

    def read(self, case: Case) -> Sample:
        values, path = self.split[self.row], case.image
        image = _picture(values["image"], path, case.window)
        mask = mask_of(case, image, layer_of(values["mask"], path / "mask"))
        return Sample(image, mask.truth, None, mask.ignored, mask.labels)


@dataclasses.dataclass(frozen=True, slots=True)
class PreparedRecord:
    """Its mask is binary already. `window` is what remains to be applied to its 8-bit image."""

    split: Split
    row: int
    digests: tuple[str, str]
    spacing: Spacing | None
    window: Window | None

    def read(self, case: Case) -> Sample:
        values, path = self.split[self.row], case.image

        def marked(role: str) -> Bool[np.ndarray, "h w"]:
            return np.asarray(Image.open(io.BytesIO(values[role]), formats=["PNG"])) > 0

        ignored = marked("ignored") if "ignored" in values else None
        return Sample(
            _picture(values["image"], path, self.window)._replace(spacing=self.spacing),
            marked("mask"),
            _picture(values["attribution"], path, None).image if case.attribution else None,
            ignored if ignored is not None and ignored.any() else None,
        )


def _picture(value: bytes | np.ndarray, path: epath.Path, window: Window | None) -> DecodedImage:
    if isinstance(value, bytes):
        return decode_picture(value, path, window)
    with naming(path):
        return DecodedImage(array_to_rgb(value, window), deep=value.dtype != np.uint8)


def _is_picture(feature: tfds.features.FeatureConnector) -> bool:
    return isinstance(feature, tfds.features.Image | tfds.features.Tensor) and len(feature.shape) >= 2


def _raw_records(builder: tfds.core.DatasetBuilder, split: str, folder: epath.Path) -> Any:
    kind, paths = builder.info.file_format, builder.info.splits[split].filepaths
    if missing := [path for path in paths if not path.exists()]:
        raise UserError(f"{folder / missing[0].name} is missing. {_REMEDY}")
    if kind == tfds.core.FileFormat.ARRAY_RECORD:
        return builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
    if kind in (None, tfds.core.FileFormat.TFRECORD):
        return _TFRecords(paths, folder)
    raise UserError(f"{folder} is stored as {kind.value}. Prepare it as array_record or tfrecord.")


class _TFRecords:
    """TFDS reads its default format only through TensorFlow.

    A record is an 8-byte length, a 4-byte checksum, the data, and another checksum.
    """

    def __init__(self, paths: Sequence[epath.Path], folder: epath.Path) -> None:
        self._places = []
        for path in paths:
            start, size = 0, path.stat().length
            with path.open("rb") as file:
                while start < size:
                    file.seek(start)
                    length = int.from_bytes(file.read(8), "little")
                    self._places.append((path, start + 12, length))
                    start += length + 16
            if start != size:
                raise UserError(f"{folder / path.name} is cut short. {_REMEDY}")

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, row: int) -> bytes:
        path, start, length = self._places[row]
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)
