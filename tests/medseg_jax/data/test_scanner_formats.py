import gzip
import itertools
import struct
import zlib

import nibabel
import numpy as np
import pydicom
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from pydicom.data import get_testdata_file

from medseg_jax import UserError
from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data import store
from medseg_jax.data.formats import nifti
from medseg_jax.data.formats.images import is_image, stem_of
from medseg_jax.data.formats.intensity import to_8_bits
from medseg_jax.data.formats.masks import read_mask
from medseg_jax.data.formats.pictures import read_image, read_picture
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.data.splits import split_for_training
from tests.medseg_jax.data.scans import SECRET, noise, write_dicom, write_png, write_volume

GREY = noise(0, 20, 30)
DEEP = GREY.astype(np.uint16)


def grey_of(path, window=None):
    return np.asarray(read_image(path, window))[..., 0]


def pydicoms(name):
    return epath.Path(get_testdata_file(name, download=False))


def read(path, **settings):
    return read_cases(Folder(path=str(path)), DataSettings(**settings))


@pytest.mark.parametrize(
    ("pixels", "fields"),
    [
        (GREY, {}),
        (np.dstack([GREY] * 3), {"photometric": "RGB"}),
        (255 - GREY, {"photometric": "MONOCHROME1"}),
        ((255 - DEEP) * 257, {"photometric": "MONOCHROME1"}),
        (DEEP * 16, {}),
        (DEEP * 2 + 1024, {"RescaleSlope": 0.5, "RescaleIntercept": -512}),
        (DEEP + 924, {"RescaleIntercept": -1024, "WindowCenter": [28, 500], "WindowWidth": [256, 9]}),
        (255 - DEEP + 700, {"photometric": "MONOCHROME1", "WindowCenter": 828, "WindowWidth": 256}),
    ],
)
def test_every_form_of_dicom_gives_the_same_pixels(tmp_path, pixels, fields):
    np.testing.assert_array_equal(grey_of(write_dicom(tmp_path / "a.dcm", pixels, **fields)), GREY)


@pytest.mark.parametrize("name", ["MR_small.dcm", "MR_small_RLE.dcm", "MR_small_bigendian.dcm"])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_a_files_own_window_agrees_with_pydicom(tmp_path, name, function):
    dataset = pydicom.dcmread(pydicoms(name))
    dataset.VOILUTFunction = function
    dataset.save_as(tmp_path / "a.dcm")
    expected = (pydicom.pixels.apply_voi_lut(dataset.pixel_array, dataset) + 2**15) / 257
    assert np.abs(grey_of(epath.Path(tmp_path / "a.dcm")) - expected).max() <= 0.5 + 1e-6


def test_ct_is_rescaled_then_windowed_and_has_its_spacing():
    path = pydicoms("CT_small.dcm")
    dataset = pydicom.dcmread(path)
    units = pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset)
    for window, limits in (((40, 400), (-160, 240)), (None, (-1000, 1000))):
        assert np.abs(grey_of(path, window) - np.interp(units, limits, (0, 255))).max() <= 0.5 + 1e-6
    assert read_picture(path).spacing == (0.661468, 0.661468)


def test_dicom_is_found_without_an_extension_and_refused_with_the_cause(tmp_path):
    path = write_dicom(tmp_path / "1.2.840.17", GREY)
    (tmp_path / "README").write_text("no image")
    assert is_image(path) and stem_of(path) == "1.2.840.17" and not is_image(path.with_name("README"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged"):
        read_image(path)
    with pytest.raises(UserError, match="several frames"):
        read_image(write_dicom(tmp_path / "a.dcm", noise(0, 2, 8, 8)))
    if not pydicom.pixels.get_decoder(pydicom.uid.JPEGLSLossless).is_available:
        with pytest.raises(UserError, match=r"JPEG-LS.*pip install"):
            read_image(pydicoms("MR_small_jpeg_ls_lossless.dcm"))


@given(st.integers(0, 99), st.integers(70, 255), st.sampled_from([1, 4, 16, 64, 256, 257]))
def test_widened_8_bit_images_come_back_exactly_however_dark(seed, peak, factor):
    grey = np.minimum(noise(seed, 9, 9), peak)
    np.testing.assert_array_equal(to_8_bits(grey.astype(np.uint16) * factor), grey)
    np.testing.assert_array_equal(to_8_bits(grey.astype(np.float32) / 255), grey)


def test_neither_padding_nor_metal_shifts_the_scale_of_ct():
    units = np.array([[-1000, -500, 0, 1000]], np.int16)
    for extremes in ([-3024, 3071], [-1024, 1000]):
        assert to_8_bits(np.c_[units, [extremes]], "ct")[0, :4].tolist() == [0, 64, 128, 255]


@pytest.mark.parametrize(("step", "lowest"), [(257, -32768), (16, -32768), (80, -600)])
def test_other_signed_images_are_not_clipped_like_ct(step, lowest):
    grey = np.arange(256).reshape(16, 16)
    np.testing.assert_array_equal(to_8_bits((grey * step + lowest).astype(np.int16)), grey)


def deep_colour_png(tmp_path, values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 7, 5, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    body = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    return epath.Path(tmp_path / "a.png")


def test_small_values_in_a_png_of_16_bit_colours_are_neither_dark_nor_empty(tmp_path):
    colours = noise(1, 5, 7, 3)
    path = deep_colour_png(tmp_path, np.rint(colours * (4095 / 255)))
    np.testing.assert_array_equal(read_image(path, "bit_depth"), colours)
    path = deep_colour_png(tmp_path, colours.astype(np.uint16) * 16)
    np.testing.assert_array_equal(read_image(path), colours)
    mask = colours[..., 0] > 99
    np.testing.assert_array_equal(read_mask(deep_colour_png(tmp_path, np.dstack([mask] * 3))), mask)


@pytest.mark.parametrize(
    ("shift", "same"), [((0.25, 0.25, 2.5), True), ((2, 0, 0), False), ((0, 0, 5), False)]
)
def test_thick_slices_excuse_no_shift(tmp_path, shift, same):
    first, second = (
        nifti.read_geometry(write_volume(tmp_path / "a.nii", noise(0, 3, 8, 9), affine))
        for affine in (nibabel.affines.from_matvec(np.diag([0.5, 0.5, 5]), at) for at in ((0, 0, 0), shift))
    )
    assert first.coincides_with(second) == same


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("flips", [(1, 1, 1), (-1, 1, -1), (1, -1, 1)])
def test_a_volume_reads_the_same_in_any_order_of_axes_and_is_written_back_in_its_own(tmp_path, axes, flips):
    slices, path = noise(0, 3, 4, 5), epath.Path(tmp_path / "b.nii.gz")
    turned = nibabel.load(write_volume(tmp_path / "a.nii", slices)).as_reoriented(np.c_[axes, flips])
    nibabel.save(turned, path)
    values, geometry = nifti.read_volume(path)
    np.testing.assert_array_equal(values, slices)
    assert geometry.spacing == (0.75, 0.5, 2) and geometry.shape == slices.shape

    content = gzip.decompress(geometry.encode(values, "", compress=True))
    written = nibabel.Nifti1Image.from_bytes(content)
    np.testing.assert_array_equal(written.get_fdata(), turned.get_fdata())
    np.testing.assert_array_equal(written.affine, turned.affine)
    assert SECRET.encode() not in content


def test_thick_and_single_slices_stay_in_their_own_plane(tmp_path):
    for shape, sizes, expected in (((3, 8, 9), (5, 1, 1), (3, 9, 8)), ((8, 1, 9), (1, 1, 1), (1, 9, 8))):
        path = write_volume(tmp_path / "a.nii", noise(0, *shape).T, np.diag([*sizes, 1]))
        assert nifti.read_geometry(path).shape == expected


def test_volumes_are_decoded_once_scaled_as_a_whole_and_kept_in_one_split(tmp_path, monkeypatch):
    for index in range(4):
        values = noise(index, 6, 8, 9).astype(np.int16) * 16
        values[0] = 160
        write_volume(tmp_path / f"images/v{index}.nii.gz", values)
        write_volume(tmp_path / f"masks/v{index}.nii", noise(index, 6, 8, 9) % 3)
    proxy, reads = nibabel.arrayproxy.ArrayProxy, []
    decode = proxy.__array__
    monkeypatch.setattr(proxy, "__array__", lambda *arguments: reads.append(1) or decode(*arguments))
    examples = store.prepare(read(tmp_path, label="2"), Stretch(8))
    assert len(reads) == 8 and [e.case.slice for e in examples] == [*range(6)] * 4
    assert (np.asarray(examples[0].picture()) == 10).all()
    truth = examples[7].read()[1]
    assert truth.spacing == (0.75, 0.5, 2)
    np.testing.assert_array_equal(truth.unpack(), noise(1, 6, 8, 9)[1] % 3 == 2)
    validation = split_for_training(examples, 0.2, 0)["val"]
    assert len(validation) == 6 and len({example.case.image for example in validation}) == 1
    windowed = store.prepare(read(tmp_path, label="2", window="0,640"), Stretch(8))
    assert (windowed[0].read()[0]["image"] == 191).all()


def test_unusable_volumes_are_named(tmp_path, monkeypatch):
    image = write_volume(tmp_path / "images/a.nii.gz", noise(0, 6, 8, 9))
    with pytest.raises(UserError, match="several labels"):
        read_mask(write_volume(tmp_path / "c.nii", noise(0, 6, 8, 9) % 3), None)
    write_volume(tmp_path / "masks/a.nii.gz", noise(0, 6, 8, 9) % 2, np.eye(4))
    with pytest.raises(UserError, match="elsewhere in space"):
        store.prepare(read(tmp_path), Stretch(8))
    with pytest.raises(UserError, match="holds 2 volumes"):
        nifti.read_geometry(write_volume(tmp_path / "b.nii", noise(0, 2, 3, 4, 5)))
    for content in (image.read_bytes()[:-200], b"text", b""):
        image.write_bytes(content)
        with pytest.raises(UserError, match=r"a\.nii\.gz"):
            nifti.read_volume(image)
    monkeypatch.setattr(nifti, "MAX_VOXELS", 100)
    with pytest.raises(UserError, match="million voxels"):
        nifti.read_geometry(image.parent.parent / "masks/a.nii.gz")


def test_a_dicom_patient_stays_on_one_side_without_being_named(tmp_path):
    for index in range(12):
        write_dicom(tmp_path / f"images/IM{index}", noise(index, 8, 8), patient=index % 4)
        write_png(tmp_path / f"masks/IM{index}.png", noise(index, 8, 8) > 99)
    examples = store.prepare(read(tmp_path), Stretch(8))
    assert SECRET not in repr([example.case for example in examples])
    validation = [int(e.case.name[2:]) % 4 for e in split_for_training(examples, 0.2, 0)["val"]]
    assert len(validation) == 3 and len(set(validation)) == 1
