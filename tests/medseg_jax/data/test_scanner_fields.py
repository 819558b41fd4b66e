"""What the header of a DICOM or NIfTI file changes: greys, spacing, the patient, and what is refused."""

import gzip

import nibabel
import numpy as np
import pydicom
import pytest
from etils import epath
from pydicom import uid

from medseg_jax import UserError
from medseg_jax.data.formats import dicom, nifti
from medseg_jax.data.formats.images import is_image
from medseg_jax.data.formats.pictures import read_image, read_picture
from tests.medseg_jax.data.scans import write_dicom

RAMP = np.arange(256, dtype=np.uint8)[None].repeat(8, 0)
DEEP = RAMP.astype(np.uint16) * 16
TABLE = np.arange(4096, dtype="<u2")


def item(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def table(entries, bits, first=0):
    return [item(LUTDescriptor=[len(entries), first, bits], LUTData=entries.tobytes())]


def palette(entries, bits):
    parts = {"Descriptor": [len(entries), 0, bits], "Data": entries.tobytes()}
    colours = ("Red", "Green", "Blue")
    fields = {f"{c}PaletteColorLookupTable{part}": value for c in colours for part, value in parts.items()}
    return {"photometric": "PALETTE COLOR", **fields}


def region(step, kind=1, units=3):
    directions = {"PhysicalUnitsXDirection": units, "PhysicalUnitsYDirection": 3}
    return item(RegionSpatialFormat=kind, PhysicalDeltaX=step, PhysicalDeltaY=2 * step, **directions)


def grey_of(tmp_path, pixels, **fields):
    return np.asarray(read_image(write_dicom(tmp_path / "a.dcm", pixels, **fields)))[..., 0]


@pytest.mark.parametrize(
    ("pixels", "fields"),
    [
        (DEEP, {"VOILUTSequence": table(TABLE // 16, 8)}),
        (DEEP, {"VOILUTSequence": table((TABLE // 16).astype(np.uint8), 8)}),
        (DEEP, {"VOILUTSequence": table(np.rint(TABLE // 16 * (4095 / 255)).astype("<u2"), 16)}),
        (DEEP, {"RescaleIntercept": -1024, "VOILUTSequence": table(TABLE // 16, 8, first=2**16 - 1024)}),
        (4080 - DEEP, {"ModalityLUTSequence": table(TABLE[::-1] // 16 * 9, 12)}),
        (DEEP, palette(TABLE // 16, 8)),
        (DEEP, palette((TABLE // 16).astype(np.uint8), 8)),
        (RAMP, palette(TABLE[:256], 16)),
        (RAMP, palette(TABLE[:256] * 256, 16)),
        (255 - RAMP, {"PresentationLUTShape": "INVERSE"}),
        (4080 - DEEP, {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE", "Modality": "DX"}),
    ],
)
def test_look_up_tables_give_the_ramp(tmp_path, pixels, fields):
    np.testing.assert_array_equal(grey_of(tmp_path, pixels, **fields), RAMP)


def test_dark_colours_stay_dark(tmp_path):
    dark = RAMP // 5
    np.testing.assert_array_equal(grey_of(tmp_path, dark, **palette(TABLE[:256] * 257 // 2 * 2, 16)), dark)
    colours = np.rint(np.dstack([dark] * 3) * (4095 / 255)).astype(np.uint16)
    np.testing.assert_array_equal(grey_of(tmp_path, colours, photometric="RGB", BitsStored=12), dark)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("padding", "dtype", "fields"),
    [
        ([4088, 4095], "u2", {"PixelPaddingValue": 4095, "PixelPaddingRangeLimit": 4088}),
        ([0, 0], "u2", {"PixelPaddingValue": 0}),
        ([-2000, -2000], "i2", {"PixelPaddingValue": -2000}),
        ([-2000, -2000], "i2", {"PixelPaddingValue": 63536}),
    ],
)
def test_padding_is_black_and_leaves_the_range_alone(tmp_path, photometric, padding, dtype, fields):
    scanned = 900 + 3 * (RAMP if photometric == "MONOCHROME2" else 255 - RAMP).astype(int)
    pixels = np.r_[np.resize(padding, RAMP.shape), scanned].astype(dtype)
    dataset = pydicom.dcmread(path := write_dicom(tmp_path / "a.dcm", pixels, photometric, Modality="MG"))
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    for keyword, value in fields.items():
        dataset.add_new(keyword, "SS" if value < 0 else "US", value)
    dataset.save_as(path)
    np.testing.assert_array_equal(np.asarray(read_image(path))[..., 0], np.r_[0 * RAMP, RAMP])


@pytest.mark.parametrize("value", [128, 255])
def test_a_padding_value_that_tissue_has_blackens_nothing(tmp_path, value):
    np.testing.assert_array_equal(grey_of(tmp_path, RAMP, PixelPaddingValue=value), RAMP)


@pytest.mark.parametrize(("implicit", "little"), [(True, True), (False, True), (False, False)])
def test_dicom_without_a_preamble_or_an_extension_is_read(tmp_path, implicit, little):
    dataset, path = item(Modality="MR"), epath.Path(tmp_path / "IM0001")
    dataset.set_pixel_data(DEEP if little else DEEP.byteswap(), "MONOCHROME2", 16)
    del dataset.file_meta
    dataset.save_as(path, implicit_vr=implicit, little_endian=little)
    assert is_image(path) and dicom.modality_of(path) == "MR"
    np.testing.assert_array_equal(np.asarray(read_image(path))[..., 0], RAMP)


DETECTOR = {"ImagerPixelSpacing": [0.2, 0.1], "EstimatedRadiographicMagnificationFactor": 2}
DISTANCES = {"DistanceSourceToDetector": 1000, "DistanceSourceToPatient": 500}


@pytest.mark.parametrize(
    ("fields", "spacing"),
    [
        (DETECTOR, (0.1, 0.05)),
        ({**DETECTOR, "PixelSpacing": [0.2, 0.1]}, (0.1, 0.05)),
        ({**DETECTOR, "PixelSpacing": [0.16, 0.08]}, (0.16, 0.08)),
        ({"ImagerPixelSpacing": [0.2, 0.1], **DISTANCES}, (0.1, 0.05)),
        ({"ImagerPixelSpacing": [0.2, 0.1]}, (0.2, 0.1)),
        ({"SequenceOfUltrasoundRegions": [region(0.5, 2, 4), region(0.02), region(-0.02)]}, (0.4, 0.2)),
        ({"SequenceOfUltrasoundRegions": [region(0.02), region(0.01)]}, None),
        ({"SequenceOfUltrasoundRegions": [region(0)]}, None),
    ],
)
def test_spacing_is_the_patients(tmp_path, fields, spacing):
    assert read_picture(write_dicom(tmp_path / "a.dcm", RAMP, **fields)).spacing == spacing


def test_a_study_stands_in_for_a_missing_patient(tmp_path):
    def patient(name, study):
        return dicom.patient_id(write_dicom(tmp_path / "a.dcm", RAMP, PatientID=name, StudyInstanceUID=study))

    placeholders = ("", "ANONYMOUS", "Anonymized_ID", "N/A", "000000", "XXXX", "De-identified", "(none)")
    assert len({patient(name, "1.2") for name in placeholders}) == 1
    assert len({patient("", "1.2"), patient("", "1.3"), patient("1.2", "1.2"), None}) == 4
    assert patient("anon7", "1.2") == patient("anon7", "1.3") != patient("anon8", "1.2")
    assert patient("", "") is None


def test_deflated_dicom_is_inflated_only_so_far(tmp_path, monkeypatch):
    dataset = pydicom.dcmread(path := write_dicom(tmp_path / "a.dcm", RAMP))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(path)
    np.testing.assert_array_equal(np.asarray(read_image(path))[..., 0], RAMP)
    monkeypatch.setattr(dicom, "MAX_INFLATED_BYTES", 2000)
    with pytest.raises(UserError, match=r"a\.dcm inflates to more than"):
        read_image(path)
    assert dicom.patient_id(path) is None


def header_alone(tmp_path, shape, zooms=(1, 1, 1), unit="unknown", name="a.nii"):
    header, path = nibabel.Nifti1Header(), epath.Path(tmp_path / name)
    header.set_data_shape(shape)
    header.set_zooms(zooms)
    header.set_xyzt_units(unit)
    content = header.binaryblock + bytes(1000)
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return path


@pytest.mark.parametrize(
    ("size", "unit", "expected"),
    [(1, "unknown", None), (1, "mm", (1, 1, 1)), (2, "unknown", (2, 2, 2)), (500, "micron", (0.5, 0.5, 0.5))],
)
def test_a_volume_has_the_spacing_that_it_states(tmp_path, size, unit, expected):
    assert nifti.read_geometry(header_alone(tmp_path, (3, 4, 5), [size] * 3, unit)).spacing == expected


@pytest.mark.parametrize(
    ("shape", "name", "cause"),
    [
        ((2, 2, 30_000), "a.nii.gz", "30,000 slices"),
        ((30_000, 2, 2), "a.nii.gz", "30000 × 2 pixels"),
        ((1000, 1000, 1000), "a.nii.gz", "cut short"),
        ((10, 10, 10), "a.nii", "cut short"),
    ],
)
def test_a_volume_beyond_the_limits_is_refused_by_its_header(tmp_path, shape, name, cause):
    with pytest.raises(UserError, match=cause):
        nifti.read_geometry(header_alone(tmp_path, shape, name=name))
