import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from etils import epath
from PIL import Image, ImageOps

from medseg_jax import UserError
from medseg_jax.data.formats.images import decode_picture, is_image
from medseg_jax.data.formats.rasters import decode_raster
from tests.medseg_jax.data.scans import noise

PATH = epath.Path("scan")
RAMP = np.arange(256, dtype=np.uint8)[None].repeat(32, 0)
COLOURS = noise(0, 20, 30, 3)


def tiff(*pages, bigtiff=False, **options):
    with tifffile.TiffWriter(content := io.BytesIO(), bigtiff=bigtiff) as writer:
        for page in pages:
            writer.write(page, **options)
    return content.getvalue()


def pillows(image, kind, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        content := io.BytesIO(), kind, **options
    )
    return content.getvalue()


def picture(content, window=None):
    return np.asarray(decode_picture(content, PATH, window).image)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 1), (1, 20, 30), (20, 30, 3), (20, 30, 4)])
def test_a_tiff_gives_back_the_array_that_was_written(dtype, shape):
    array = (noise(1, *shape).astype(int) % 5 - 2).astype(dtype)
    np.testing.assert_array_equal(decode_raster(tiff(array), PATH).values, array.squeeze(), strict=True)


@pytest.mark.parametrize(
    "content",
    [
        *(tiff(COLOURS, compression=name) for name in ("lzw", "packbits", "zlib", "zstd")),
        tiff(COLOURS, tile=(16, 16), bigtiff=True),
        tiff(np.moveaxis(COLOURS, -1, 0), photometric="rgb", planarconfig="separate"),
        tiff(COLOURS, photometric="minisblack", planarconfig="contig"),
        tiff(np.dstack([COLOURS, noise(1, 20, 30)]), extrasamples=["unspecified"]),
        tiff(COLOURS, COLOURS[::2, ::2], COLOURS[::4, ::4]),
        tiff(COLOURS[::4, ::4], COLOURS, metadata=None),
        pillows(Image.fromarray(COLOURS).convert("CMYK"), "TIFF"),
        imagecodecs.png_encode(COLOURS.astype(np.uint16) * 16),
    ],
    ids=lambda content: len(content),
)
def test_every_layout_of_colours_gives_the_same_picture(content):
    np.testing.assert_array_equal(picture(content), COLOURS)


@pytest.mark.parametrize(
    "content",
    [
        tiff((RAMP.astype(int) - 128).astype(np.int8)),
        tiff(RAMP.astype(np.uint32) << 24),
        tiff(RAMP.astype(np.float16) / 255),
        tiff(RAMP / 255),
        tiff(255 - RAMP, photometric="miniswhite"),
        tiff((255 - RAMP).astype(np.uint16) * 13, photometric="miniswhite"),
        tiff(255 - RAMP, colormap=np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1))),
        tiff(RAMP, colormap=np.tile(np.arange(256, dtype=np.uint16), (3, 1))),
        imagecodecs.png_encode(np.dstack([RAMP.astype(np.uint16) * 13, np.full(RAMP.shape, 65535, "u2")])),
        pillows(RAMP, "GIF"),
    ],
    ids=lambda content: len(content),
)
def test_every_type_of_grey_gives_the_same_picture(content):
    np.testing.assert_array_equal(picture(content), np.dstack([RAMP] * 3))


def test_a_gif_is_an_image():
    assert is_image(epath.Path("21_manual1.GIF"))


def test_a_fax_is_read_as_it_is_shown():
    drawing = RAMP > 200
    content = pillows(drawing, "TIFF", compression="group4", tiffinfo={262: 0})
    np.testing.assert_array_equal(decode_raster(content, PATH).values, drawing)
    np.testing.assert_array_equal(picture(content)[..., 0], drawing * 255)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tiff(RAMP, RAMP), "several frames"),
        (tiff(RAMP, RAMP[:, :200]), "several frames"),
        (tiff(noise(0, 5, 8, 9), truncate=True), "several frames"),
        (pillows(RAMP, "GIF", save_all=True, append_images=[Image.fromarray(~RAMP)]), "several frames"),
        (tiff(noise(0, 8, 9, 2), photometric="minisblack", planarconfig="contig"), "2 channels"),
        (tiff(noise(0, 8, 9, 7), photometric="minisblack", planarconfig="contig"), "7 channels"),
        (tiff(RAMP.astype(complex)), "real numbers"),
        (tiff(COLOURS, compression="lzw")[:-300], "cannot be read"),
        (pillows(np.zeros((2, 3000), np.uint8), "PNG"), "3000 × 2 pixels"),
        (tiff(np.zeros((70_000, 80), bool)), "80 × 70000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_one_picture_is_refused(content, cause):
    with pytest.raises(UserError, match=f"scan .*{cause}"):
        picture(content)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_rasters_and_pictures_are_turned_as_pillow_turns_them(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(pillows(COLOURS, "PNG", exif=exif))))
    content = pillows(COLOURS, kind, exif=exif)
    raster, decoded = decode_raster(content, PATH), decode_picture(content, PATH, None)
    np.testing.assert_array_equal(raster.values, expected)
    np.testing.assert_array_equal(decoded.image, expected)
    assert (raster.orientation, decoded.turned) == (orientation, orientation in (2, 3, 4))


def test_transparency_becomes_alpha():
    for values, key in ((RAMP, 7), (RAMP.astype(np.uint16), 7), (np.dstack([RAMP] * 3), (7, 7, 7))):
        alpha = decode_raster(pillows(values, "PNG", transparency=key), PATH).values[..., -1]
        np.testing.assert_array_equal(alpha, (RAMP != 7) * np.iinfo(values.dtype).max)
    indexed = Image.fromarray(RAMP % 2)
    indexed.putpalette([1, 2, 3, 4, 5, 6])
    for kind in ("PNG", "GIF"):
        raster = decode_raster(pillows(indexed, kind, transparency=0), PATH)
        np.testing.assert_array_equal(raster.values, RAMP % 2)
        assert raster.palette[:2].tolist() == [[1, 2, 3, 0], [4, 5, 6, 255]]


def test_jpeg_is_lossy_in_any_container():
    contents = (pillows(COLOURS, "JPEG"), tiff(COLOURS, compression="jpeg"), tiff(COLOURS))
    assert [decode_raster(content, PATH).lossy for content in contents] == [True, True, False]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_the_robust_rule_stretches_8_bits_too(kind):
    np.testing.assert_array_equal(picture(pillows(RAMP // 64 * 9, kind), "robust")[..., 0], RAMP // 64 * 85)
