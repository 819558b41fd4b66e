"""The rule for a data set's intensities, decided once for all its images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import is_dicom, is_volume, read_content
from medseg_jax.data.formats.intensity import Window
from medseg_jax.data.formats.pictures import pixels_of, read_picture
from medseg_jax.data.formats.ranges import could_be_ct, is_exact_picture, looks_like_ct
from medseg_jax.data.formats.rasters import decode_raster
from medseg_jax.data.records import InMemory, field_of, is_path
from medseg_jax.errors import UserError
from medseg_jax.runtime.threads import attempt, in_threads

_IMAGES, _VOLUMES = 16, 4
_ALWAYS_8_BIT = (".jpg", ".jpeg", ".bmp", ".gif")


class _Scan(NamedTuple):
    is_ct: bool
    could_be_ct: bool
    window: Window | None = None


def with_scale(cases: Sequence[Case], are_records: bool = False) -> list[Case]:
    """Cases that have no window get their data set's rule. Pictures need none."""
    undecided = [c for c in cases if c.window is None and (not c.source or isinstance(c.source, InMemory))]
    rule = _rule_for(undecided) if undecided else None
    # A run on records would take a centre and a width for given ones, and refuse to resume without them.
    rule = None if are_records and isinstance(rule, tuple) else rule
    return [case.but(window=case.window or rule) for case in cases] if rule else list(cases)


def _rule_for(cases: Sequence[Case]) -> Window | None:
    images = sorted({str(case.image): case for case in cases}.items())
    most = _VOLUMES if images[0][1].slice is not None else _IMAGES
    sample = [case for _, case in images[:: -(-len(images) // most)]]
    # A file that cannot be read is reported when it is prepared.
    scans = [s for s in in_threads(lambda case: attempt(lambda: _inspect(case)), sample) if type(s) is _Scan]
    if not scans:
        return None
    if all(windows := {scan.window for scan in scans}):
        # CT files that bring one window lend it to the model, for images that bring none.
        return windows.pop() if len(windows) == 1 else None
    return "ct" if any(s.is_ct for s in scans) and all(s.could_be_ct for s in scans) else "robust"


def _inspect(case: Case) -> _Scan | None:
    """None for a picture."""
    image = field_of(case.source.fetch(), "image") if isinstance(case.source, InMemory) else case.image
    if not is_path(image):
        return _of_pixels(pixels_of(image))
    path = epath.Path(image)
    if is_volume(path):
        from medseg_jax.data.formats.nifti import read_volume

        return _of_values(read_volume(path)[0])
    if is_dicom(path):
        from medseg_jax.data.formats.dicom import modality_of, window_of

        is_ct = modality_of(path) == "CT"
        return _Scan(is_ct, is_ct, window_of(path) if is_ct else None) if read_picture(path).deep else None
    if path.name.lower().endswith(_ALWAYS_8_BIT):
        return None
    return _of_pixels(decode_raster(read_content(path), path).values)


def _of_pixels(pixels: np.ndarray) -> _Scan | None:
    if pixels.dtype == np.uint8:
        return None
    colours = np.atleast_3d(pixels)[..., : 3 if pixels.shape[2:] > (2,) else 1]
    return None if is_exact_picture(_finite(colours)) else _of_values(colours)


def _of_values(values: np.ndarray) -> _Scan:
    values = _finite(values)
    return _Scan(looks_like_ct(values), could_be_ct(values))


def _finite(values: np.ndarray) -> np.ndarray:
    if not (values := values[np.isfinite(values)] if values.dtype.kind == "f" else values).size:
        raise UserError("It is empty.")
    return values
