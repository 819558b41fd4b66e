"""NIfTI volumes as stacks of slices, shown the same way up however the file orders its axes."""

import contextlib
import dataclasses
import gzip
import math
import zlib
from collections.abc import Iterator
from typing import cast

import nibabel
import numpy as np
from etils import epath
from jaxtyping import Float, Shaped
from nibabel import orientations
from nibabel.arrayproxy import ArrayProxy

from medseg_jax.data.formats.decoded import limit_size
from medseg_jax.data.formats.images import Spacing
from medseg_jax.errors import UserError

MAX_VOXELS = 1_000_000_000
MAX_SLICES = 10_000
# Deflate cannot pack more bytes into one.
_MAX_COMPRESSION = 1032
# Where slices, rows and columns run to, across each of the world's axes, as radiologists view them.
_VIEWS = ("LIP", "PIL", "SPL")
_AXIAL, _THICK = 2, 2
# By the lowest three bits of `xyzt_units`: metres and microns.
_MILLIMETRES = {1: 1000.0, 3: 0.001}
# In voxels. Programs differ by a half in where they put the origin.
_MAX_OFFSET = 0.6
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_DAMAGE = (
    *(OSError, EOFError, ValueError, KeyError, zlib.error),
    *(nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError),
    orientations.OrientationError,
)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How a file's voxels lie in space, and so how they are cut into slices."""

    header: nibabel.Nifti1Header

    @property
    def shape(self) -> tuple[int, ...]:
        """Slices, rows and columns."""
        return tuple(self._stored_shape[axis] for axis in np.argsort(self._turn()[:, 0]))

    @property
    def spacing(self) -> Spacing | None:
        """None where the header has only what libraries fill an empty one with."""
        unit, sizes = int(self.header["xyzt_units"]) & 7, nibabel.affines.voxel_sizes(self._affine())
        if not (self.is_placed or unit) and (sizes == 1).all():
            return None
        slices, rows, columns = sizes * _MILLIMETRES.get(unit, 1.0)
        return round(float(rows), 6), round(float(columns), 6), round(float(slices), 6)

    @property
    def is_placed(self) -> bool:
        return bool(self.header["sform_code"] or self.header["qform_code"])

    def coincides_with(self, other: "Geometry") -> bool:
        """Whether each corner voxel lies on its counterpart. Millimetres would let thick slices slide."""
        corners = np.array(list(np.ndindex(2, 2, 2))) * np.subtract(self.shape, 1)
        in_other = nibabel.affines.apply_affine(np.linalg.inv(other._affine()) @ self._affine(), corners)
        return bool(np.abs(in_other - corners).max() <= _MAX_OFFSET)

    def to_slices(self, stored: np.ndarray) -> Shaped[np.ndarray, "slices h w"]:
        return orientations.apply_orientation(stored.reshape(self._stored_shape), self._turn())

    def to_stored(self, slices: Shaped[np.ndarray, "slices h w"]) -> np.ndarray:
        """In the file's own shape and order of axes."""
        back = orientations.ornt_transform(self._view(), self._orientation())
        return orientations.apply_orientation(slices, back).reshape(self.header.get_data_shape())

    def encode(self, slices: Shaped[np.ndarray, "slices h w"], description: str, compress: bool) -> bytes:
        """A file of `slices` on this grid. Of the header it takes the geometry alone, and no free text."""
        kind = nibabel.Nifti2Image if isinstance(self.header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        image = kind(self.to_stored(slices), None)
        for field in _GEOMETRY_FIELDS:
            image.header[field] = self.header[field]
        image.header["descrip"] = description.encode()
        return gzip.compress(image.to_bytes(), 1, mtime=0) if compress else image.to_bytes()

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return (*map(int, self.header.get_data_shape()), 1, 1)[:3]

    def _orientation(self) -> Float[np.ndarray, "3 2"]:
        return orientations.io_orientation(self.header.get_best_affine())

    def _view(self) -> Float[np.ndarray, "3 2"]:
        """Axial, unless the file is one slice, or a stack of thick slices, in another plane."""
        sizes, world = nibabel.affines.voxel_sizes(self.header.get_best_affine()), self._orientation()[:, 0]
        across = _AXIAL
        if self._stored_shape.count(1) == 1:
            across = int(world[self._stored_shape.index(1)])
        elif sizes.max() >= _THICK * np.median(sizes):
            across = int(world[sizes.argmax()])
        return orientations.axcodes2ornt(_VIEWS[across])

    def _turn(self) -> Float[np.ndarray, "3 2"]:
        return orientations.ornt_transform(self._orientation(), self._view())

    def _affine(self) -> Float[np.ndarray, "4 4"]:
        """From slice, row and column to the world."""
        return self.header.get_best_affine() @ orientations.inv_ornt_aff(self._turn(), self._stored_shape)


def read_geometry(path: epath.Path) -> Geometry:
    """From the header alone."""
    with _opened(path) as image:
        return Geometry(image.header)


def read_volume(
    path: epath.Path, fallback: Geometry | None = None
) -> tuple[Shaped[np.ndarray, "slices h w"], Geometry]:
    """The rescaled values. A file that does not say how it lies takes `fallback`, if that has its shape."""
    with _opened(path) as image:
        geometry, voxels = Geometry(image.header), cast(ArrayProxy, image.dataobj)
        if fallback and not geometry.is_placed and fallback.header.get_data_shape() == image.shape:
            geometry = fallback
        values = np.asarray(voxels, None if (voxels.slope, voxels.inter) == (1, 0) else np.float32)
        return geometry.to_slices(values), geometry


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[nibabel.Nifti1Image]:
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if path.name.lower().endswith(".gz") else file
            start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
            kinds = (nibabel.Nifti1Image, nibabel.Nifti2Image)
            kind = next((k for k in kinds if k.header_class.may_contain_header(start)), None)
            if kind is None:
                raise UserError(f"{path} is not a NIfTI file. Replace or remove it.")
            stream.seek(0)
            image = kind.from_file_map(kind.make_file_map({"image": stream}), mmap=False)
            _require_one_grey_volume(path, image)
            voxels = cast(ArrayProxy, image.dataobj)
            # nibabel would set aside all that the header promises before it found out.
            most = path.stat().length * (1 if stream is file else _MAX_COMPRESSION)
            if voxels.offset + math.prod(voxels.shape) * voxels.dtype.itemsize > most:
                raise UserError(f"{path} is cut short: it holds fewer voxels than it says. Copy it again.")
            yield image
    except UserError:
        raise
    except MemoryError:
        raise UserError(f"{path} does not fit in memory. Cut it into parts.") from None
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{path} cannot be read ({reason}). Replace or remove it.") from error


def _require_one_grey_volume(path: epath.Path, image: nibabel.Nifti1Image) -> None:
    if (count := math.prod(image.shape[3:])) > 1:
        raise UserError(f"{path} holds {count} volumes. Save the one to segment as a file of its own.")
    if image.get_data_dtype().kind not in "iuf" or min(image.shape, default=0) < 1:
        raise UserError(f"{path} holds no grey values. Save it with one real number per voxel.")
    if math.prod(image.shape) > MAX_VOXELS:
        raise UserError(f"{path} has more than {MAX_VOXELS // 10**6} million voxels. Cut it into parts.")
    slices, rows, columns = Geometry(image.header).shape
    if slices > MAX_SLICES:
        raise UserError(
            f"{path} has {slices:,} slices, and at most {MAX_SLICES:,} are read. Cut it into parts."
        )
    limit_size(path, rows, columns)
