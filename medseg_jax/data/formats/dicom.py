"""DICOM files of one frame. No message quotes pydicom, whose own may hold a patient's fields."""

import contextlib
import io
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pydicom
from etils import epath
from jaxtyping import Shaped
from pydicom import filereader

from medseg_jax.data.formats.decoded import MAX_PIXELS, limit_size
from medseg_jax.data.formats.dicom_display import linear_window, numbers, shown_colours, shown_greys
from medseg_jax.data.formats.images import DecodedImage, Spacing, array_to_rgb, read_content
from medseg_jax.data.formats.intensity import Window
from medseg_jax.errors import UserError

MAX_INFLATED_BYTES = 4 * MAX_PIXELS
# An ultrasound region's codes for a picture of tissue, and for centimetres.
_FLAT, _CENTIMETRES = 1, 3
# What anonymisers write for every patient alike.
_PLACEHOLDER = re.compile(
    rb"0*|x+|(patient|subject)?(id)?|(anon(ym(ous|i[sz]ed)?)?|deidentified|unknown|no|dummy)(patient)?(id)?"
    rb"|none|null|nan?|removed|redacted|empty|blank|default|unspecified|not(available|specified|provided)"
)
_FRAME_GROUPS = ("PixelValueTransformationSequence", "FrameVOILUTSequence", "PixelMeasuresSequence")


def read_dicom(path: epath.Path, window: Window | None) -> DecodedImage:
    with _opened(path) as dataset:
        stored = dataset.pixel_array
        if stored.ndim == 3 or dataset.PhotometricInterpretation == "PALETTE COLOR":
            return DecodedImage(array_to_rgb(shown_colours(stored, dataset), window), _spacing(dataset))
        grey, deep = shown_greys(stored, dataset, window)
        return DecodedImage(array_to_rgb(grey), _spacing(dataset), deep)


def read_stored_values(path: epath.Path) -> tuple[Shaped[np.ndarray, "h w *c"], Spacing | None]:
    with _opened(path) as dataset:
        return dataset.pixel_array, _spacing(dataset)


def patient_id(path: epath.Path) -> bytes | None:
    """For telling patients apart in memory, by their study where they have no ID. It must reach no output."""
    patient, study = _raw_fields(path, "PatientID", "StudyInstanceUID")
    if not _PLACEHOLDER.fullmatch(re.sub(rb"[\s_./^#*?()<>\[\]-]", b"", patient.lower())):
        return patient
    # No ID holds a backslash.
    return b"\\" + study if study else None


def modality_of(path: epath.Path) -> str | None:
    """Such as CT or MR, from the header alone."""
    return _raw_fields(path, "Modality")[0].decode("ascii", "replace").upper() or None


def window_of(path: epath.Path) -> tuple[float, float] | None:
    with _opened(path) as dataset:
        return linear_window(dataset)


def _raw_fields(path: epath.Path, *keywords: str) -> list[bytes]:
    """Raw, because pydicom would quote a malformed value in a warning."""
    # Whatever is wrong with the file is reported when its pixels are read.
    with contextlib.suppress(Exception), path.open("rb") as file:
        _limit_inflation(file, path)
        dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=list(keywords))
        items = [dataset.get_item(keyword) for keyword in keywords]
        return [(getattr(item, "value", None) or b"").strip(b" \0") for item in items]
    return [b""] * len(keywords)


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[pydicom.Dataset]:
    file = io.BytesIO(read_content(path))
    try:
        _limit_inflation(file, path)
        dataset = pydicom.dcmread(file, force=True)
        if "Rows" not in dataset:
            raise UserError(f"{path} is not a DICOM image. Replace or remove it.")
        limit_size(path, dataset.Rows, dataset.Columns)
        if int(dataset.get("NumberOfFrames") or 1) > 1:
            raise UserError(f"{path} holds several frames. Save each as a file, or convert it to NIfTI.")
        _require_decoder(path, dataset)
        _lift_frame_groups(dataset)
        yield dataset
    except UserError:
        raise
    except Exception:  # pydicom raises a dozen kinds for a damaged file.
        raise UserError(f"{path} is damaged, or is DICOM without an image. Replace or remove it.") from None


def _limit_inflation(file: BinaryIO, path: epath.Path) -> None:
    """pydicom inflates a deflated file whole, even to read its header."""
    filereader.read_preamble(file, force=True)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == pydicom.uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (chunk := file.read(2**13)):
            if (size := size + len(inflater.decompress(chunk))) > MAX_INFLATED_BYTES:
                raise UserError(
                    f"{path} inflates to more than {MAX_INFLATED_BYTES // 10**6} MB. "
                    "Scale it down or cut it into tiles."
                )
    file.seek(0)


def _require_decoder(path: epath.Path, dataset: pydicom.Dataset) -> None:
    # A file without a preamble names no syntax. Of the one that pydicom found, only the byte order matters.
    is_little = dataset.original_encoding[1]
    plain = pydicom.uid.ImplicitVRLittleEndian if is_little else pydicom.uid.ExplicitVRBigEndian
    dataset.file_meta.setdefault("TransferSyntaxUID", plain)
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        plugins = pydicom.pixels.get_decoder(syntax).available_plugins
    except NotImplementedError:
        raise UserError(f"{path} is compressed as {syntax.name}. Export it uncompressed.") from None
    # Pillow is on offer for all lossy JPEG, but decodes only 8 bits of it.
    too_deep = syntax == pydicom.uid.JPEGExtended12Bit and dataset.BitsStored > 8 and plugins == ("pillow",)
    if syntax.is_compressed and (too_deep or not plugins):
        raise UserError(f"{path} is compressed as {syntax.name}. To read it: pip install 'pylibjpeg[all]'")


def _lift_frame_groups(dataset: pydicom.Dataset) -> None:
    """Enhanced DICOM keeps its rescale, window and spacing in nested groups."""
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for groups in dataset.get(keyword) or ():
            for group in filter(None, map(groups.get, _FRAME_GROUPS)):
                dataset.update(group[0])


def _spacing(dataset: pydicom.Dataset) -> Spacing | None:
    """In the patient. An ultrasound picture whose regions differ in scale has none."""
    scales = _ultrasound_scales(dataset) or [_pixel_spacing(dataset)]
    spacing = scales[0]
    is_usable = len(spacing) == 2 and all(0 < step < np.inf for step in spacing)
    return spacing if is_usable and np.allclose(scales, spacing, rtol=1e-3) else None


def _ultrasound_scales(dataset: pydicom.Dataset) -> list[Spacing]:
    return [
        tuple(10 * abs(step) for axis in "YX" for step in numbers(region.get(f"PhysicalDelta{axis}")))
        for region in dataset.get("SequenceOfUltrasoundRegions") or ()
        if region.get("RegionSpatialFormat", _FLAT) == _FLAT
        and region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _CENTIMETRES
    ]


def _pixel_spacing(dataset: pydicom.Dataset) -> Spacing:
    """By the standard's part 3, 10.7.1, a `PixelSpacing` that repeats the detector's is not calibrated."""
    spacing, detector = (numbers(dataset.get(keyword)) for keyword in ("PixelSpacing", "ImagerPixelSpacing"))
    if spacing and (spacing != detector or dataset.get("PixelSpacingCalibrationType")):
        return spacing
    far, near = (float(dataset.get(f"DistanceSourceTo{end}") or 0) for end in ("Detector", "Patient"))
    factor = float(dataset.get("EstimatedRadiographicMagnificationFactor") or (near and far / near))
    return tuple(step / max(factor, 1) for step in detector)
