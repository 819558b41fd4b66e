"""DICOM files of one frame. No message quotes pydicom, whose own may hold a patient's fields."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydicom
from etils import epath
from jaxtyping import Shaped, UInt8
from pydicom import pixels as dicom_pixels

from medseg_jax.data.formats.images import DecodedImage, Spacing, array_to_rgb, limit_pixels, read_content
from medseg_jax.data.formats.intensity import Window, bounds, stretch, to_8_bits
from medseg_jax.errors import UserError

# What anonymisers write for every patient alike.
_PLACEHOLDER = re.compile(
    rb"0*|x+|(patient|subject)?(id)?|(anon(ym(ous|i[sz]ed)?)?|deidentified|unknown|no|dummy)(patient)?(id)?"
    rb"|none|null|nan?|removed|redacted|empty|blank|default|unspecified|not(available|specified|provided)"
)
_FRAME_GROUPS = ("PixelValueTransformationSequence", "FrameVOILUTSequence", "PixelMeasuresSequence")


def read_dicom(path: epath.Path, window: Window | None) -> DecodedImage:
    """Rescaled, then windowed by `window`, or else by the file's own, and with MONOCHROME1 inverted."""
    with _opened(path) as dataset:
        stored = dataset.pixel_array
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            stored = dicom_pixels.apply_color_lut(stored, dataset)
        if stored.ndim == 3:
            return DecodedImage(array_to_rgb(stored), _spacing(dataset))
        values = _rescaled(stored, dataset)
        deep = values.dtype != np.uint8
        grey = None if deep and isinstance(window, tuple) else _own_window(values, dataset)
        grey = to_8_bits(values, window, dataset.get("Modality") == "CT") if grey is None else grey
        inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
        return DecodedImage(array_to_rgb(255 - grey if inverted else grey), _spacing(dataset), deep)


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


def _raw_fields(path: epath.Path, *keywords: str) -> list[bytes]:
    """Raw, because pydicom would quote a malformed value in a warning."""
    # Whatever is wrong with the file is reported when its pixels are read.
    with contextlib.suppress(Exception), path.open("rb") as file:
        dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=list(keywords))
        items = [dataset.get_item(keyword) for keyword in keywords]
        return [(getattr(item, "value", None) or b"").strip(b" \0") for item in items]
    return [b""] * len(keywords)


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[pydicom.Dataset]:
    content = read_content(path)
    try:
        dataset = pydicom.dcmread(io.BytesIO(content), force=True)
        if "Rows" not in dataset:
            raise UserError(f"{path} is not a DICOM image. Replace or remove it.")
        limit_pixels(path, dataset.Rows * dataset.Columns)
        if int(dataset.get("NumberOfFrames") or 1) > 1:
            raise UserError(f"{path} holds several frames. Save each as a file, or convert it to NIfTI.")
        _require_decoder(path, dataset)
        _lift_frame_groups(dataset)
        yield dataset
    except UserError:
        raise
    except Exception:  # pydicom raises a dozen kinds for a damaged file.
        raise UserError(f"{path} is damaged, or is DICOM without an image. Replace or remove it.") from None


def _require_decoder(path: epath.Path, dataset: pydicom.Dataset) -> None:
    # A file without a preamble has the standard's default syntax.
    dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        plugins = dicom_pixels.get_decoder(syntax).available_plugins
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


def _rescaled(stored: Shaped[np.ndarray, "h w"], dataset: pydicom.Dataset) -> Shaped[np.ndarray, "h w"]:
    padding = dataset.get("PixelPaddingValue")
    if isinstance(padding, int) and (scanned := stored != padding).any():
        # Padding outside the scanned values would stretch the scale. MONOCHROME1 pads with its top value.
        black = np.max if dataset.PhotometricInterpretation == "MONOCHROME1" else np.min
        if not 0 <= padding <= stored[scanned].max() + 1:
            stored = np.where(scanned, stored, black(stored[scanned]))
    if dataset.get("ModalityLUTSequence"):
        return dicom_pixels.apply_modality_lut(stored, dataset)
    slope, intercept = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def _own_window(
    values: Shaped[np.ndarray, "h w"], dataset: pydicom.Dataset
) -> UInt8[np.ndarray, "h w"] | None:
    """The file's first window or look-up table, by the standard's part 3, C.11.2."""
    centre, width = (_numbers(dataset.get(keyword)) for keyword in ("WindowCenter", "WindowWidth"))
    if centre and width and width[0] > 0:
        function = dataset.get("VOILUTFunction")
        if function == "SIGMOID":
            return stretch(np.tanh(2 * (values - centre[0]) / width[0]), -1, 1)
        exact = function == "LINEAR_EXACT" or width[0] <= 1
        return stretch(values, *bounds((centre[0], width[0]) if exact else (centre[0] - 0.5, width[0] - 1)))
    if tables := dataset.get("VOILUTSequence"):
        looked_up = dicom_pixels.apply_voi(np.rint(values).astype(np.int64), dataset)
        return stretch(looked_up, 0, 2 ** tables[0].LUTDescriptor[2] - 1)
    return None


def _spacing(dataset: pydicom.Dataset) -> Spacing | None:
    spacing = _numbers(dataset.get("PixelSpacing") or dataset.get("ImagerPixelSpacing"))
    return spacing if len(spacing) == 2 and min(spacing) > 0 else None


def _numbers(value: Any) -> tuple[float, ...]:
    return () if value in (None, "") else tuple(map(float, np.atleast_1d(value)))
