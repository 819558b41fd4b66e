import numpy as np
import pytest
from etils import epath
from PIL import Image

from medseg_jax import UserError
from medseg_jax.data.formats import decoded, images
from medseg_jax.data.formats.masks import read_mask
from medseg_jax.data.formats.pictures import read_image
from tests.support import shared

GREY = np.random.default_rng(0).integers(0, 256, (20, 30), dtype=np.uint8)
ROWS, COLUMNS = np.mgrid[:64, :96]
LEFT, RIGHT = np.hypot(ROWS - 30, COLUMNS - 25) < 15, np.hypot(ROWS - 34, COLUMNS - 70) < 12


def saved(tmp_path, image, name="file.png", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(tmp_path / name, **options)
    return epath.Path(tmp_path / name)


def paint(*layers):
    return sum(np.multiply.outer(mask, value) for mask, value in layers).astype(np.uint8)


def with_palette(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8), "P")
    image.putpalette(palette)
    return image


@pytest.mark.parametrize(
    ("image", "name"),
    [
        *((Image.fromarray(GREY).convert(mode), "a.png") for mode in ("L", "LA", "P", "RGB", "RGBA")),
        (GREY, "a.BMP"),
        (GREY.astype(np.uint16) * 257, "a.png"),
        (np.rint(GREY * (4095 / 255)).astype(np.uint16), "a.tif"),
        (GREY.astype(np.uint16), "a.png"),
        (GREY.astype(np.float32) / 255, "a.tiff"),
    ],
)
def test_every_lossless_form_gives_the_same_pixels(tmp_path, image, name):
    np.testing.assert_array_equal(read_image(saved(tmp_path, image, name)), np.dstack([GREY] * 3))


def test_unusable_images_are_named(tmp_path, monkeypatch):
    path = saved(tmp_path, GREY)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match=r"file\.png cannot be read"):
        read_image(path)
    with pytest.raises(UserError, match="several frames"):
        read_image(saved(tmp_path, GREY, "a.tif", save_all=True, append_images=[Image.fromarray(GREY)]))
    monkeypatch.setattr(decoded, "MAX_PIXELS", 100)
    with pytest.raises(UserError, match="megapixels"):
        read_image(saved(tmp_path, GREY))


@pytest.mark.parametrize(
    ("mask", "name"),
    [
        (LEFT, "m.png"),
        (paint((LEFT, 1)), "m.png"),
        (paint((LEFT, 255)), "m.bmp"),
        (paint((LEFT, 255)), "m.jpg"),
        (LEFT.astype(np.uint16) * 65535, "m.png"),
        (LEFT.astype(np.float32), "m.tif"),
        (paint((LEFT, (255, 0, 0))), "m.png"),
        (paint((LEFT, (0, 0, 0, 255))), "m.png"),
        (paint((LEFT, (255, 255, 255, 0)), (LEFT | ~LEFT, (0, 0, 0, 255))), "m.png"),
        (with_palette(LEFT, [0, 0, 0, 128, 0, 0]), "m.png"),
        (with_palette(~LEFT, [255, 255, 255, 0, 0, 0]), "m.png"),
    ],
)
def test_every_form_of_a_mask_gives_the_same_mask(tmp_path, mask, name):
    np.testing.assert_array_equal(read_mask(saved(tmp_path, mask, name)), LEFT)


def test_soft_edges_and_empty_masks_are_ordinary(tmp_path):
    soft = Image.fromarray(paint((LEFT, 255))).resize((384, 256), Image.Resampling.BICUBIC)
    assert read_mask(saved(tmp_path, soft)).mean() == pytest.approx(LEFT.mean(), rel=0.02)
    assert not read_mask(saved(tmp_path, paint((LEFT, 0)), "m.jpg")).any()
    assert not read_mask(saved(tmp_path, Image.new("RGBA", (9, 9), (255, 255, 255, 0)))).any()
    halved = Image.fromarray(paint((LEFT, 255))).reduce(2)
    np.testing.assert_array_equal(read_mask(saved(tmp_path, halved)), np.asarray(halved) > 127)
    once_a_jpeg = Image.open(saved(tmp_path, paint((LEFT, 255)), "m.jpg"))
    np.testing.assert_array_equal(read_mask(saved(tmp_path, once_a_jpeg)), LEFT)


@pytest.mark.parametrize("values", [[*range(10), 255], range(0, 140, 10)])
def test_a_map_of_many_labels_is_matched_exactly(tmp_path, values):
    stripes = np.repeat(np.array(values, np.uint8), 6)[None].repeat(20, 0)
    with pytest.raises(UserError, match="several labels"):
        read_mask(saved(tmp_path, stripes))
    np.testing.assert_array_equal(read_mask(saved(tmp_path, stripes), str(values[2])), stripes == values[2])


@pytest.mark.parametrize(
    ("left", "right", "name", "label"),
    [
        (1, 2, "m.png", "1"),
        (1, 255, "m.png", "1"),
        (128, 255, "m.jpg", "128"),
        ((0, 255, 0), (0, 0, 255), "m.png", "green"),
        ((0, 0, 255), (0, 255, 0), "m.jpg", "#0000ff"),
    ],
)
def test_several_labels_need_a_choice(tmp_path, left, right, name, label):
    path = saved(tmp_path, paint((LEFT, left), (RIGHT, right)), name, quality=95, subsampling=0)
    with pytest.raises(UserError, match="several labels"):
        read_mask(path)
    np.testing.assert_array_equal(read_mask(path, label), LEFT)


@pytest.mark.parametrize("others", [0, 2])
def test_a_chosen_label_is_found_whether_or_not_its_file_has_others(tmp_path, others):
    values = paint((LEFT, 1), (RIGHT, others))
    palette = with_palette(values, [0, 0, 0, 128, 0, 0, 0, 128, 0])
    for path in (
        saved(tmp_path, values.astype(np.float32), "float.tif"),
        saved(tmp_path, palette, "palette.png", transparency=0),
        saved(tmp_path, np.dstack([values] * 3 + [paint((values > 0, 255))]), "layer.png"),
    ):
        np.testing.assert_array_equal(read_mask(path, "1"), LEFT)


def test_any_damage_is_a_mistake_with_the_files_name(tmp_path, recwarn):
    exif, rng, refused = Image.Exif(), np.random.default_rng(0), 0
    exif.update({274: 6, 271: "maker", 282: 72.0})
    path = saved(tmp_path, GREY, "a.jpg", exif=exif)
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(200):
        damaged = content.copy()
        damaged[rng.integers(0, 100, 2)] = rng.integers(0, 13, 2)
        try:
            images.decode_picture(damaged.tobytes(), path, None)
        except UserError as error:
            refused += "a.jpg" in str(error)
    assert refused


def test_real_jpeg_masks_are_thresholded():
    for path in sorted(shared("data/kvasir-seg/masks").iterdir())[::10]:
        np.testing.assert_array_equal(
            read_mask(epath.Path(path)), np.asarray(Image.open(path).convert("L")) > 127
        )
