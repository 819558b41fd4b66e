"""How `score` reads another tool's predictions."""

import nibabel
import numpy as np
import pytest
from PIL import Image

import medseg_jax
from medseg_jax import UserError
from tests.medseg_jax.data.test_masks import COLUMNS, LEFT, RIGHT, RING, ROWS, as_jpeg, painted, saved

EMPTY = np.zeros(LEFT.shape, np.uint8)
SIGMOID = 1 / (1 + np.exp((np.hypot(ROWS - 22, COLUMNS - 20) - 11.99) / 2))
TWO = np.uint8(LEFT + 2 * RIGHT)


def dice(predictions, masks, label=None, ignore=None, **options):
    overrides = {"data.label": label, "data.ignore": ignore}
    return medseg_jax.score(predictions, masks, overrides=overrides, **options)["dice_mean"]


def volume(path, values, description=""):
    image = nibabel.Nifti1Image(np.dstack([values, values]), np.eye(4))
    image.header["descrip"] = description
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize(("kind", "scale"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
@pytest.mark.parametrize("peak", [1, 0.45])
def test_probabilities_are_cut_at_half_of_full_scale(tmp_path, kind, scale, peak):
    values = (SIGMOID * peak * scale).astype(kind)
    truth = np.uint8(values > scale / 2)
    for prediction in (values, Image.fromarray(values), saved(tmp_path / "a.tif", values)):
        assert dice([prediction], [truth]) == 1
    assert dice(volume(tmp_path / "a.nii", values), volume(tmp_path / "b.nii", truth)) == 1


def test_a_faint_map_among_others_is_empty_and_a_sigmoids_floor_is_background():
    maps = [np.uint8(SIGMOID * 255), np.uint8(LEFT), TWO, EMPTY + 3]
    assert dice(maps, [maps[0] > 127, EMPTY, EMPTY, EMPTY]) == 1
    assert dice([np.where(LEFT, 65535, 26).astype(np.uint16)], [LEFT]) == 1


def test_a_prediction_of_another_label_earns_nothing():
    ones = np.uint8(RIGHT)
    assert dice([ones], [TWO], 2) == 0
    assert dice([ones], [TWO], 2, prediction_label=1) == 1
    assert dice([ones, TWO], [TWO, TWO], 2) == 0.5


def test_masks_of_the_one_target_count_whatever_its_label(tmp_path):
    for prediction in (RIGHT, RIGHT * np.uint8(255), RIGHT * 0.8):
        assert dice([prediction], [TWO], 2) == 1
    truth = volume(tmp_path / "true.nii", TWO)
    assert dice(volume(tmp_path / "ours.nii", np.uint8(RIGHT), "medseg-jax 012abc"), truth, 2) == 1
    assert dice(volume(tmp_path / "theirs.nii", np.uint8(RIGHT)), truth, 2) == 0


def test_black_targets_pair_with_predictions_of_either_kind():
    inverted = painted([255, 0], LEFT)
    assert dice([inverted, painted([0, 255], LEFT), EMPTY], [inverted, inverted, EMPTY + 255], "0") == 1


def test_greys_saved_as_jpeg_stay_labels():
    greys = painted([0, 128, 255], TWO)
    assert min(dice([as_jpeg(greys, 90)], [greys], label) for label in (128, 255)) > 0.99


@pytest.mark.parametrize(
    ("predictions", "label", "remedy"),
    [
        ([LEFT * np.uint8(255)], 128, "prediction_label=255"),
        ([LEFT * np.uint8(115)], None, "prediction_label=115"),
        ([np.uint8(LEFT), LEFT * np.uint8(2)], None, "prediction_label=1,2"),
        ([painted([(68, 1, 84)], EMPTY)], None, "prediction_label="),
        ([as_jpeg(painted([0, 1], LEFT), 95)], None, "as PNG"),
    ],
)
def test_what_could_be_read_two_ways_is_refused(predictions, label, remedy):
    truth = painted([0, 128, 255], TWO) if label else LEFT
    with pytest.raises(UserError, match=remedy):
        dice(predictions, [truth] * len(predictions), label)


def test_ignored_pixels_count_for_nothing():
    truth, generous = np.uint8(LEFT + RING * 255), LEFT | RING
    with pytest.raises(UserError, match=r"data\.ignore=255"):
        dice([generous], [truth], 1)
    assert dice([generous, truth], [truth, truth], ignore=255) == 1 > dice([generous], [truth], 1, "none")


def test_the_masks_obey_the_rule_of_a_data_set():
    with pytest.raises(UserError, match=r"data\.label=1,2"):
        dice([LEFT, LEFT], [LEFT * 1, LEFT * 2])


def test_scans_beside_their_table_are_not_masks_and_nnunets_channel_is_no_part_of_a_name(tmp_path):
    saved(tmp_path / "set/a.png", RIGHT)
    truth, mine = saved(tmp_path / "truth/a.png", LEFT), saved(tmp_path / "mine/a_0000.png", LEFT).parent
    (tmp_path / "set/table.csv").write_text("image,mask,text\na.png,../truth/a.png,cyst\n")
    assert dice(mine, tmp_path / "set") == dice(mine, truth.parent) == 1
    truth.unlink()
    with pytest.raises(UserError, match=r"truth/a\.png"):
        dice(mine, tmp_path / "set")
