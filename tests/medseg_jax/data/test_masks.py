"""The mask reader, and the rules that hold over a data set's masks."""

import io

import nibabel
import numpy as np
import pytest
from etils import epath
from PIL import Image, ImageFilter
from scipy import ndimage

from medseg_jax import UserError
from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data.checks.check import check_data
from medseg_jax.data.formats.mask_layers import layer_of
from medseg_jax.data.formats.masks import read_mask, select
from medseg_jax.data.label_rules import label_problems
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.records import read_records
from medseg_jax.data.samples import digests_of, map_samples

ROWS, COLUMNS = np.mgrid[:48, :72]
LEFT, RIGHT = np.hypot(ROWS - 22, COLUMNS - 20) < 12, np.hypot(ROWS - 26, COLUMNS - 52) < 10
RING = ndimage.binary_dilation(LEFT, iterations=2) & ~LEFT
PURPLE, TEAL, YELLOW = (68, 1, 84), (32, 144, 140), (253, 231, 36)
# The background first.
SCHEMES = [
    [0, 1, 2],
    [0, 128, 255],
    [255, 128, 0],
    [(0, 0, 0), (255, 0, 0), (0, 255, 0)],
    [(0, 0, 0), (128, 0, 0), (0, 128, 0)],
    [PURPLE, TEAL, YELLOW],
]


def painted(scheme, labels):
    return Image.fromarray(np.array(scheme, np.uint8)[labels.astype(int)])


def saved(path, image, **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return epath.Path(path)


def as_jpeg(image, quality):
    image.save(content := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(content)


def name_of(value):
    return str(value) if isinstance(value, int) else "#" + bytes(value).hex()


def data_set(root, masks):
    for index, mask in enumerate(masks):
        saved(root / f"images/{index}.png", np.random.default_rng(index).integers(0, 256, (48, 72), np.uint8))
        saved(root / f"masks/{index}.png", np.asarray(mask, np.uint8))
    return root


def samples_of(root, **settings):
    cases = read_cases(Folder(path=str(root)), DataSettings(**settings))
    return list(map_samples(lambda _, read: read(), cases))


@pytest.mark.parametrize("seed", range(6))
def test_any_labels_in_any_encoding_come_back_or_are_refused(tmp_path, seed):
    rng, scheme = np.random.default_rng(seed), SCHEMES[seed]
    # Each gives an image and its file's extension. The first three keep every pixel.
    encodings = [
        lambda image: (image, "png"),
        lambda image: (image, "gif"),
        lambda image: (image.convert("RGBA"), "tif"),
        lambda image: (image, "jpg"),
        lambda image: (as_jpeg(image, 90), "png"),
        lambda image: (image.filter(ImageFilter.GaussianBlur(rng.uniform(0.6, 1.2))), "png"),
        lambda image: (image.resize((100, 67)).resize((72, 48)), "gif"),
    ]
    for trial in range(35):
        labels, kind = np.zeros((48, 72), int), trial % (7 if seed else 3)
        for label in (1, 2)[: rng.integers(3)]:
            centre = rng.uniform(18, 30), rng.uniform(-2, 2) + 32 * label - 12
            labels[np.hypot(ROWS - centre[0], COLUMNS - centre[1]) < rng.uniform(10, 14)] = label
        image, extension = encodings[kind](painted(scheme, labels))
        path = saved(tmp_path / f"mask.{extension}", image, quality=90) if kind == 3 else None
        path = path or saved(tmp_path / f"mask.{extension}", image)
        unsure = (ndimage.morphological_gradient(labels, 3) > 0) & (kind > 2)
        for chosen in ([1], [2], [1, 2]):
            mask = read_mask(path, ",".join(name_of(scheme[label]) for label in chosen))
            assert (mask == np.isin(labels, chosen))[~unsure].all(), (trial, chosen)
        if labels.max() == 2:
            with pytest.raises(UserError, match=r"data\.label="):
                read_mask(path)
        elif not np.any(scheme[0]):
            assert (read_mask(path) == (labels > 0))[~unsure].all(), trial


def test_a_soft_edge_is_cut_half_way_with_or_without_its_label(tmp_path):
    soft = painted([0, 255], LEFT).resize((144, 96), Image.Resampling.BILINEAR)
    for label in (None, "255", "white", "1,255"):
        np.testing.assert_array_equal(read_mask(saved(tmp_path / "m.png", soft), label), np.array(soft) > 127)


def test_a_flat_patch_of_jpeg_noise_is_no_label(tmp_path):
    values = LEFT * np.uint8(255)
    values[:8, 64:] = 17
    np.testing.assert_array_equal(read_mask(saved(tmp_path / "m.jpg", values, quality=95)), LEFT)


def test_a_colour_maps_target_survives_jpeg(tmp_path):
    path = saved(tmp_path / "m.jpg", painted([PURPLE, YELLOW], LEFT))
    assert (read_mask(path, "#fde724") != LEFT).sum() < 0.02 * LEFT.sum()


def test_numbered_classes_do_not_survive_jpeg(tmp_path):
    with pytest.raises(UserError, match="as PNG"):
        read_mask(saved(tmp_path / "m.jpg", painted([0, 1, 2], LEFT + 2 * RIGHT)), "1")


def test_a_range_joins_numbered_objects_however_many_and_small(tmp_path):
    objects = np.zeros((48, 72), np.uint16)
    objects[2:46:2, 2:70:4] = np.arange(22 * 17).reshape(22, 17) + 1
    path = saved(tmp_path / "m.png", objects)
    with pytest.raises(UserError, match=r"data\.label=1-374"):
        read_mask(path)
    np.testing.assert_array_equal(read_mask(path, "1-374"), objects > 0)
    cells = np.uint8(ROWS // 6 * 12 + COLUMNS // 6)
    np.testing.assert_array_equal(read_mask(saved(tmp_path / "m.png", cells), "40"), cells == 40)


@pytest.mark.parametrize("label", ["255,0,0", "200,10,30", "2-1", "1,,2"])
def test_a_mistyped_label_is_refused(tmp_path, label):
    with pytest.raises(UserError, match="#0000ff"):
        read_mask(saved(tmp_path / "m.png", painted([(0, 0, 0), (200, 10, 30)], LEFT)), label)


def test_one_bit_and_transparent_masks(tmp_path):
    for label in ("1", "255"):
        np.testing.assert_array_equal(read_mask(saved(tmp_path / "m.png", LEFT), label), LEFT)
    for label in (None, "black"):
        path = saved(tmp_path / "m.png", painted([255, 0], LEFT), transparency=255)
        np.testing.assert_array_equal(read_mask(path, label), LEFT)


def test_a_background_is_never_the_target_unless_it_is_named(tmp_path):
    for scheme, labels in (([255, 0], LEFT), ([PURPLE], LEFT & RIGHT)):
        with pytest.raises(UserError, match="whole border"):
            read_mask(saved(tmp_path / "m.png", painted(scheme, labels)))
    path = saved(tmp_path / "m.png", painted([255, 0], LEFT))
    np.testing.assert_array_equal([read_mask(path, "0"), read_mask(path, "255")], [LEFT, ~LEFT])


def test_masks_that_are_white_on_most_borders_are_refused_but_one_full_mask_is_not(tmp_path):
    at_the_edge = np.hypot(ROWS, COLUMNS - 30) < 12
    with pytest.raises(UserError, match="most of the image's border"):
        samples_of(data_set(tmp_path, [~at_the_edge * 255, np.full((48, 72), 255)]))
    assert samples_of(data_set(tmp_path, [at_the_edge * 255, np.full((48, 72), 255)]))[1].truth.all()


@pytest.mark.parametrize(
    ("values", "label", "remedy"),
    [
        ((1, 2), None, "1,2"),
        ((255, 128), None, "128,255"),
        ((1, 255), "1", "1,255"),
        ((1, 255), "255", "1,255"),
    ],
)
def test_labels_that_differ_between_files_are_refused_until_named(tmp_path, values, label, remedy):
    root = data_set(tmp_path / "data", [LEFT * values[0], LEFT * 0, RIGHT * values[1]])
    with pytest.raises(UserError, match=f"data.label={remedy}") as refusal:
        samples_of(root, label=label)
    assert check_data(str(root), tmp_path, {"data.label": label})["problems"] == [str(refusal.value)]
    assert [s.truth.sum() for s in samples_of(root, label=remedy)] == [LEFT.sum(), 0, RIGHT.sum()]


def test_records_obey_the_rule_unless_their_prompts_name_the_labels():
    def read(*texts):
        masks = LEFT * 1, RIGHT * 2
        records = [{"image": np.uint8(ROWS), "mask": m, "text": t} for m, t in zip(masks, texts, strict=True)]
        return list(map_samples(lambda _, read: read().truth.any(), read_records(records, DataSettings())))

    assert read("liver", "tumour") == [True, True]
    with pytest.raises(UserError, match="differ between files"):
        read("lesion", "lesion")


def test_a_border_of_255_is_ignored_or_background_as_asked(tmp_path):
    root = data_set(tmp_path, [LEFT + RING * 255])
    for label in (None, "1"):
        with pytest.raises(UserError, match=r"data\.ignore=255"):
            samples_of(root, label=label)
        (sample,) = samples_of(root, label=label, ignore="255")
        np.testing.assert_array_equal([sample.truth, sample.ignored], [LEFT, RING])
    assert samples_of(root, label="1", ignore="none")[0].ignored is None
    (case,) = read_cases(Folder(path=str(root)), DataSettings())
    plain, none, ignoring = digests_of([case.but(ignore=each) for each in (None, "none", "255")])
    assert plain == none != ignoring


def test_volumes_have_unions_and_ignored_voxels(tmp_path):
    labels = np.dstack([LEFT + RIGHT * 2, RING * -1, LEFT * 3]).astype(np.int16)
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), tmp_path / kind / "a.nii")
    samples = samples_of(tmp_path, label="1,2", ignore="-1")
    assert [s.truth.sum() for s in samples] == [(LEFT | RIGHT).sum(), 0, 0]
    assert [s.ignored is not None and s.ignored.sum() for s in samples] == [False, RING.sum(), False]


def test_a_pillow_mask_keeps_its_palette():
    mask = Image.fromarray(np.uint8(~LEFT))
    mask.putpalette([255, 255, 255, 0, 0, 0])
    (case,) = read_records([{"image": np.uint8(ROWS), "mask": mask}], DataSettings())
    np.testing.assert_array_equal(case.source.read(case).truth, LEFT)


def test_a_turned_image_needs_a_mask_that_says_how_it_lies(tmp_path):
    root, exif = data_set(tmp_path, [LEFT]), Image.Exif()
    exif[274] = 3
    saved(root / "images/0.png", np.uint8(ROWS), exif=exif)
    with pytest.raises(UserError, match="EXIF orientation"):
        samples_of(root)
    saved(root / "masks/0.png", LEFT, exif=exif)
    np.testing.assert_array_equal(samples_of(root)[0].truth, LEFT[::-1, ::-1])


@pytest.mark.parametrize(("colour", "other"), [(170, 255), ((255, 255, 0), (255, 0, 0))])
def test_noise_makes_no_second_label_of_a_data_sets_one(colour, other):
    def labels(value, radius):
        disc = np.hypot(ROWS - 24, COLUMNS - 33) < radius
        image = as_jpeg(painted([np.zeros_like(value), value], disc), 75)
        return select(layer_of(image, epath.Path("a")), None).labels, "a"

    seen = [labels(colour, radius) for radius in (3, 4, 6, 15, 17, 20)]
    assert not list(label_problems(seen))
    assert "labels differ" in next(label_problems([*seen, labels(other, 20)]))


def test_class_numbers_over_255_are_those_classes():
    divided = layer_of(((LEFT + 2 * RIGHT + 255 * RING) / 255).astype(np.float32), epath.Path("a"))
    truth, ignored, _ = select(divided, "2", "255")
    assert (truth == RIGHT).all() and (ignored == RING).all()
    assert (select(layer_of(LEFT / 255, epath.Path("a")), None).truth == LEFT).all()


@pytest.mark.parametrize("key", [0, 255])
@pytest.mark.parametrize("mode", ["1", "L"])
def test_white_on_black_is_the_mask_whichever_is_transparent(tmp_path, mode, key):
    path = saved(tmp_path / "a.png", Image.fromarray(LEFT).convert(mode), transparency=key)
    assert (read_mask(path) == LEFT).all()
