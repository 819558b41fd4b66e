import ml_dtypes
import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data.folders import list_data
from medseg_jax.data.formats.intensity import to_8_bits
from medseg_jax.data.formats.pictures import as_picture, read_image
from medseg_jax.data.samples import picture_of
from medseg_jax.errors import UserError
from tests.medseg_jax.data.scans import noise, write_dicom, write_png, write_volume

SEEDS = st.integers(0, 999)


def tissue(seed, shape=(4, 32, 32), background=0.0):
    rng = np.random.default_rng(seed)
    return (rng.gamma(9, 60, shape) * (rng.random(shape) >= background)).astype(np.float32)


def difference(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b, int))


@given(SEEDS, st.floats(1e-6, 1e6), st.floats(-3, 3), st.sampled_from([0, 0.5, 0.9]))
def test_neither_a_scale_nor_an_offset_changes_a_scan(seed, scale, offset, background):
    values = tissue(seed, background=background)
    changed = (values.astype(np.float64) + 500 * offset) * scale
    assert difference(to_8_bits(changed, "robust"), to_8_bits(values, "robust")).max() <= 1


@given(SEEDS, st.sampled_from([4, 20, 1e6, -20, np.inf, np.nan]), st.sampled_from([None, "robust"]))
def test_a_few_outliers_leave_the_rest_as_it_was(seed, factor, window):
    values = tissue(seed, (16, 64, 64))
    spoilt = values.copy()
    spoilt[0, 0, :3] = factor * values.max()
    assert difference(to_8_bits(spoilt, window), to_8_bits(values, window))[1:].max() <= 2


@given(SEEDS, st.sampled_from([0, 0.997]))
def test_brighter_stays_brighter_and_a_small_object_keeps_its_greys(seed, background):
    values = tissue(seed, (128, 128), background)
    grey = to_8_bits(values, "robust").ravel()[values.ravel().argsort()]
    assert (np.diff(grey.astype(int)) >= 0).all() and (grey[0], grey[-1]) == (0, 255)
    assert len(np.unique(grey)) > 20


def test_one_more_count_in_the_brightest_pixel_changes_nothing(tmp_path):
    values, greys = np.minimum(tissue(0, (64, 64)), 1000).astype(np.uint16), []
    for peak in (1023, 1024):
        values[0, 0] = peak
        greys.append(read_image(write_dicom(tmp_path / f"{peak}.dcm", values, Modality="MR")))
    assert not difference(*greys).any()
    assert to_8_bits(values, "bit_depth").max() == 64 and to_8_bits(values - 1, "bit_depth")[0, 0] == 255


def test_a_files_modality_decides_what_is_ct(tmp_path):
    crop = np.array([[-100, 0, 40, 100]], np.int16)
    for values in (crop, np.c_[crop, [[-1000, -3024, 3071]]].astype(np.int16)):
        for window in (None, "robust", "ct"):
            grey = read_image(write_dicom(tmp_path / "a.dcm", values, Modality="CT"), window)
            assert np.asarray(grey)[0, :4, 0].tolist() == [115, 128, 133, 140]
    assert np.ptp(read_image(write_dicom(tmp_path / "a.dcm", crop, Modality="MR"), "ct")) == 255


def folder_of(root, images):
    for name, values in enumerate(images):
        write = write_volume if values.ndim == 3 else write_png
        suffix = "nii" if values.ndim == 3 else "png"
        write(root / "images" / f"{name}.{suffix}", values)
        write(root / "masks" / f"{name}.{suffix}", np.zeros(values.shape, np.uint8))
    return Folder(path=str(root))


def test_a_data_set_has_one_rule_for_all_its_images(tmp_path):
    crop, bright = (tissue(0) / 5 - 100).astype(np.int16), tissue(1).astype(np.int16)
    chest = np.where(np.arange(32) < 8, np.int16(-1000), crop)
    widened = noise(0, 8, 8).astype(np.uint16) * 257
    sets = {
        "ct": ([crop, chest], "ct"),
        "mr": ([bright, noise(0, 4, 32, 32)], "robust"),
        "both": ([chest, bright], "robust"),
        "pictures": ([noise(0, 8, 8), widened], None),
        "dim": ([(bright[0] // 9).astype(np.uint16)], "robust"),
        "signed noise": ([(bright - 300 + np.random.default_rng(0).normal(0, 400, bright.shape))], "robust"),
        "dark and bright": ([(bright[0] // 9).astype(np.uint16), bright[1].astype(np.uint16)], "robust"),
    }
    folders = {name: folder_of(tmp_path / name, images) for name, (images, _) in sets.items()}
    for name, folder in folders.items():
        ((_, cases),) = list_data(DataSettings(folders=[folder], text="a"))
        assert {case.window for case in cases} == {sets[name][1]}, name
    ((_, cases),) = list_data(DataSettings(folders=[folders["ct"]], text="a"))
    without_air, with_air = (np.asarray(picture_of(cases[index]).image) for index in (0, 4))
    np.testing.assert_array_equal(without_air[:, 8:], with_air[:, 8:])
    together = list_data(DataSettings(folders=[folders["mr"], folders["pictures"]], text="a"))
    assert {case.window for _, cases in together for case in cases} == {"robust"}


def test_a_filler_far_below_the_tissue_has_no_say():
    values = tissue(0, (32, 32))
    filled = np.pad(values, 8, constant_values=-9999)
    assert not difference(to_8_bits(filled, "robust")[8:-8, 8:-8], to_8_bits(values, "robust")).any()


def test_a_model_of_ct_sees_dicom_and_arrays_alike(tmp_path):
    units = (tissue(0, (32, 32)) - 600).astype(np.int16)
    path = write_dicom(tmp_path / "images" / "a.dcm", units, Modality="CT", WindowCenter=40, WindowWidth=400)
    write_png(tmp_path / "masks" / "a.png", np.zeros((32, 32), np.uint8))
    ((_, (case,)),) = list_data(DataSettings(folders=[Folder(path=str(tmp_path))], text="a"))
    assert not difference(picture_of(case).image, read_image(path)).any()
    for window in (case.window, "ct"):
        assert not difference(read_image(path, window), as_picture(units, window).image).any()


def test_a_model_of_pictures_refuses_a_normalised_array():
    image = noise(0, 16, 16)
    for normalised in (image / 127.5 - 1, (image / 255 - 0.485) / 0.229, image / 255 / 255):
        with pytest.raises(UserError, match=r"normalised.*data\.window=robust"):
            as_picture(normalised, None)
        assert difference(*(as_picture(each, "robust").image for each in (normalised, image))).max() <= 1


CASTS = {
    "over 255": lambda image: image / 255,
    "float": lambda image: image * 1.0,
    "int": lambda image: image.astype(int),
    "bfloat16": lambda image: image.astype(ml_dtypes.bfloat16),
    "overshoot": lambda image: np.select([image == 255, image == 0], [263, -6], image.astype(int)),
    "overshoot over 255": lambda image: np.where(image == 255, 263, image.astype(int)) / 255,
    "pillow": lambda image: Image.fromarray(image.astype(np.float32)),
}


@pytest.mark.parametrize("cast", CASTS)
def test_a_picture_in_another_type_is_that_picture_or_is_refused(cast):
    for image in (noise(0, 48, 48), noise(1, 48, 48) // 4 + 30):
        assert not difference(as_picture(CASTS[cast](image), None).image.convert("L"), image).any()
        if "overshoot" not in cast:  # To a model of scans, those are other values.
            found, wanted = (as_picture(each, "robust").image for each in (CASTS[cast](image), image))
            assert difference(found, wanted).max() <= 1
        for window in ("ct", (40.0, 400.0), (-600.0, 1500.0)):
            with pytest.raises(UserError, match="8-bit image"):
                as_picture(CASTS[cast](image), window)


def test_values_in_other_units_than_the_window_are_refused_by_name(tmp_path):
    units = tissue(0, (32, 32)) - 1000
    for shifted in (units + 32768, units + 1024):
        with pytest.raises(UserError, match=r"a\.png has values from .* other units"):
            read_image(write_png(tmp_path / "a.png", shifted.astype(np.uint16)), "ct")
    with pytest.raises(UserError, match="other units"):
        as_picture((units - units.mean()) / units.std(), (40.0, 400.0))
    assert np.ptp(as_picture(units, "ct").image) > 100
    assert not np.any(as_picture(np.full((4, 4), -1000.0), (40.0, 400.0)).image)
    grey = noise(0, 8, 8)
    widened = read_image(write_png(tmp_path / "a.png", grey.astype(np.uint16) * 257), (40.0, 400.0))
    assert not difference(widened.convert("L"), grey).any()


@pytest.mark.parametrize("window", [None, "robust", "ct", "bit_depth", (0.0, 1.0)])
def test_an_image_without_a_finite_value_is_refused(tmp_path, window):
    Image.fromarray(np.full((4, 4), np.nan, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match=r"a\.tif holds no finite value"):
        read_image(epath.Path(tmp_path / "a.tif"), window)
