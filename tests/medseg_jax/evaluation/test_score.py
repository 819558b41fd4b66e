"""`medseg score`, and its agreement with `medseg eval`."""

import csv
import json
import shutil
import subprocess
import sys
from typing import Annotated

import nibabel
import numpy as np
import pytest
from PIL import Image

import medseg_jax
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.evaluation.scoring import _scaled
from medseg_jax.models.vilmedsam.letterbox import Letterbox
from tests.medseg_jax import tiny
from tests.medseg_jax.data.scans import SECRET, write_dicom, write_png
from tests.support import shared

pytestmark = pytest.mark.usefixtures("without_charts")
PROMPT = "the bright lesion"


def square(left=0, value=255, shape=(20, 30)):
    mask = np.zeros(shape, np.uint8)
    mask[4:12, left : left + 8] = value
    return mask


def save(folder, masks):
    folder.mkdir(exist_ok=True, parents=True)
    for name, mask in masks.items():
        Image.fromarray(mask).save(folder / name)
    return folder


def results(folder):
    with (folder / "per_image.csv").open(newline="", encoding="utf-8") as file:
        rows = {row.pop("name"): row for row in csv.DictReader(file)}
    return json.loads((folder / "metrics.json").read_bytes(), parse_constant=pytest.fail), rows


def assert_same_results(evaluated, scored):
    (expected, expected_rows), (metrics, rows) = results(evaluated), results(scored)
    keys = expected.keys() - {"job", "remarks", "trained_on", "validated_on", "left_out", "overlap"}
    assert {key: metrics[key] for key in keys} == {key: expected[key] for key in keys}
    numbers = [
        {name: row | {"prompt": "", "split": ""} for name, row in each.items()}
        for each in (rows, expected_rows)
    ]
    assert numbers[0] == numbers[1]


@pytest.fixture
def score(medseg, tmp_path):
    def run(predictions, masks, *options, fails=False):
        if not fails:
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
        folders = save(tmp_path / "predicted", predictions), save(tmp_path / "true", masks)
        output = medseg("score", *folders, "--out", tmp_path / "out", *options, fails=fails)
        return output if fails else results(tmp_path / "out")

    return run


def test_a_stray_picture_does_not_hide_a_data_sets_fault(medseg, tmp_path):
    save(tmp_path / "data", {"preview.png": square()})
    save(tmp_path / "data/images", {"a.png": square(), "b.png": square()})
    masks = save(tmp_path / "data/masks", {"a.png": square()})
    assert "b.png has no mask" in medseg("score", masks, masks.parent, "--out", tmp_path / "out", fails=True)


def test_predict_then_score_equals_eval(medseg, tiny_run, phantoms, tmp_path):
    images = sorted(phantoms.glob("images/test*"))
    medseg("predict", tiny_run, *images, "--prompts", phantoms / "prompts.csv", "--out", tmp_path / "masks")
    medseg("eval", tiny_run, "--data", phantoms, "--tolerance", 1, "--out", tmp_path / "eval")
    medseg("score", tmp_path / "masks", phantoms, "--tolerance", 1, "--out", tmp_path / "score")
    assert_same_results(tmp_path / "eval", tmp_path / "score")
    metrics, _ = results(tmp_path / "score")
    assert metrics["nsd_tolerance"] == 1 and "hd95_mean_px" in metrics["intervals"]


@pytest.mark.parametrize(("axis", "millimetres"), [(0, 1), (1, 1.6), (2, 6)])
def test_a_shift_along_each_axis_of_a_volume_has_its_length(medseg, tmp_path, axis, millimetres):
    truth, affine = np.zeros((9, 10, 11), np.uint8), np.diag([0.5, 0.8, 3, 1])
    truth[3, 3, 3] = 1
    nibabel.save(nibabel.Nifti1Image(truth, affine), tmp_path / "true.nii")
    nibabel.save(nibabel.Nifti1Image(np.roll(truth, 2, axis), affine), tmp_path / "mine.nii")
    command = ["score", tmp_path / "mine.nii", tmp_path / "true.nii", "--out", tmp_path]
    medseg(*command)
    assert results(tmp_path)[0]["hd95_mean_mm"] == pytest.approx(millimetres)
    nibabel.save(nibabel.Nifti1Image(truth, np.eye(4)), tmp_path / "mine.nii")
    assert "mine.nii" in medseg(*command, fails=True)


def test_eval_at_the_models_size_and_without_named_images(medseg, tiny_run, phantoms, tmp_path):
    for kind in ("images", "masks"):
        paths = sorted(phantoms.glob(f"{kind}/test*"))[:9]
        save(
            tmp_path / kind, {path.name: np.asarray(Image.open(path).resize((192, 128), 0)) for path in paths}
        )
    command = [
        "eval",
        tiny_run,
        "--data",
        tmp_path,
        f"--set=data.text={PROMPT}",
        "--out",
        tmp_path / "out",
    ]
    medseg(*command, "--resolution", "model", "--exclude", "test_001")
    metrics, rows = results(tmp_path / "out")
    assert (metrics["resolution"], metrics["left_out"], len(rows)) == ("model", ["test_001"], 8)
    small = Image.open(tmp_path / "images/test_000.png").resize((64, 64), Image.Resampling.BICUBIC)
    truth = Image.open(tmp_path / "masks/test_000.png").resize((64, 64), 0)
    assert int(rows["test_000"]["true_pixels"]) == np.count_nonzero(truth)
    assert int(rows["test_000"]["predicted_pixels"]) == medseg_jax.load(tiny_run).predict(small, PROMPT).sum()
    assert "--exclude typo" in medseg(*command, "--exclude", "typo", fails=True)
    assert "Did you mean model" in medseg(*command, "--resolution", "models", fails=True)


def test_eval_can_leave_out_near_duplicates_of_training_images(medseg, tiny_run, phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    brighter = Image.open(data / "images/train_007.png").point(lambda value: min(value + 9, 255))
    brighter.save(data / "images/test_002.png")
    medseg("eval", tiny_run, "--data", data, "--without-duplicates", "--out", tmp_path)
    metrics, rows = results(tmp_path)
    assert metrics["left_out"] == ["test_002"] and len(rows) == 10 and "test_002" not in rows


def test_dicom_is_scored_by_patient_in_millimetres_and_with_a_chosen_window(
    medseg, tiny_run, phantoms, tmp_path
):
    model, data = shutil.copytree(tiny_run / "model", tmp_path / "model"), tmp_path / "data"
    description = json.loads((model / "model.json").read_bytes())
    description["recipe"]["data"]["folders"] += [{"path": f"ct{w}", "window": [40, w]} for w in (80, 400)]
    (model / "model.json").write_text(json.dumps(description))
    for index, path in enumerate(sorted(phantoms.glob("images/test*"))):
        deep = np.asarray(Image.open(path)).astype(np.uint16) + 1000
        write_dicom(data / f"images/IM{index}", deep, patient=index % 3, PixelSpacing=[0.5, 2])
        write_png(data / f"masks/IM{index}.png", np.asarray(Image.open(phantoms / "masks" / path.name)))
    text, window, out = f"--set=data.text={PROMPT}", "--set=data.window=1127.5,255", tmp_path / "out"
    assert "several windows" in medseg("eval", model, "--data", data, text, fails=True)

    said = medseg("eval", model, "--data", data, text, window, "--out", out / "eval")
    said += medseg("predict", model, data / "images", text, window, "--out", out / "masks")
    said += medseg("score", out / "masks", data, "--out", out / "score")
    assert_same_results(out / "eval", out / "score")
    metrics, _ = results(out / "eval")
    assert metrics["bootstrap"]["groups"] == 3 and "measured_px" not in metrics and metrics["dice_mean"] > 0
    assert SECRET not in said and not any(SECRET.encode() in path.read_bytes() for path in out.rglob("*.*"))


def test_a_dicoms_rows_and_columns_keep_their_own_spacing(medseg, tmp_path):
    write_dicom(tmp_path / "data/images/a.dcm", square(), PixelSpacing=[0.5, 2])
    save(tmp_path / "data/masks", {"a.png": square(4)})
    for axis, millimetres in enumerate((1.5, 6)):
        save(tmp_path / "mine", {"a.png": np.roll(square(4), 3, axis)})
        medseg("score", tmp_path / "mine", tmp_path / "data", "--out", tmp_path)
        assert results(tmp_path)[0]["hd95_mean_mm"] == millimetres


def test_a_published_layouts_word_for_its_label_is_not_asked_of_predictions(medseg, tmp_path):
    folder = tmp_path / "data/Test/COVID-19"
    for name, left in (("images", 0), ("lung masks", 0), ("infection masks", 9)):
        save(folder / name, {"a.png": square(left)})
    options = ["--set", "data.label=infection", "--out", tmp_path]
    medseg("score", folder / "infection masks", tmp_path / "data", *options)
    assert results(tmp_path)[0]["dice_mean"] == 1


def test_moving_the_text_encoder_keeps_a_folders_word(phantoms, tmp_path):
    class WithEncoder(tiny.Tiny):
        class Settings(tiny.Tiny.Settings):
            text: Annotated[str, medseg_jax.Role.LOCATION] = "here"

    segmenter = medseg_jax.create(WithEncoder, {"data.folders": [{"path": str(phantoms), "text": "cyst"}]})
    segmenter.save(segmenter.variables, tmp_path)
    for key, word in (("model.text", "cyst"), ("data.text", "other")):
        scores = medseg_jax.evaluate(tmp_path, phantoms, overrides={key: "other"})
        assert {row["prompt"] for row in scores.per_image} == {word}


def test_spacing_follows_the_resizing():
    assert _scaled((1, 2, 5), 128, 256, Stretch(64)) == (2, 8, 5)
    assert _scaled((1, 2, 5), 128, 256, Letterbox(64, 8, False)) == (4, 8, 5)


def test_files_pair_whatever_their_affixes_case_and_extension(score):
    predictions = {"A.PNG": square(1), "b_pred.bmp": square(2), "c.tif": square(3), "=1+1.png": square(4)}
    masks = {"a_Mask.png": square(1), "B_segmentation.png": square(2, 1), "mask_c.jpg": square(3)}
    masks |= {
        "=1+1.png": square(4),
        "d.png": square(value=99),
        "d_mask.png": square(),
        "d_mask_1.png": square(9),
    }
    metrics, rows = score(predictions | {"d.png": square() | square(9), "extra.png": square()}, masks)
    assert metrics["dice_mean"] == 1 and metrics["n"] == 5 and "'=1+1" in rows
    assert "left out" in metrics["remarks"][0]


def test_busi_as_published_is_the_union_of_its_masks(medseg, tmp_path):
    folder = shared("data/busi/Dataset_BUSI_with_GT/benign")
    parts = sorted(folder.glob("benign (195)_mask*"))
    union = np.any([np.asarray(Image.open(path).convert("L")) > 0 for path in parts], axis=0)
    save(tmp_path / "mine", {"benign (195).png": union})
    medseg("score", tmp_path / "mine", folder, "--missing", "skip", "--out", tmp_path)
    assert len(parts) == 3 and results(tmp_path)[0]["dice_mean"] == 1


def test_a_missing_prediction_is_never_dropped_silently(score):
    files = {"a.png": square()}, {"a.png": square(), "b.png": square()}
    assert "1 of 2 masks have no prediction (b)" in score(*files, fails=True)
    for choice, dice in (("empty", 0.5), ("skip", 1)):
        metrics, _ = score(*files, "--missing", choice)
        assert metrics["dice_mean"] == dice and metrics["missing_predictions"] == ["b"] and metrics["remarks"]


@pytest.mark.parametrize(
    ("predictions", "options", "message"),
    [
        ({"a.png": square(shape=(30, 20))}, [], "a.png is 20 × 30 pixels"),
        ({"a.png": square(), "a_mask.png": square()}, [], "could be"),
        ({"b.png": square()}, ["--missing", "empty"], "is named after"),
        ({"a.png": square(0, 1) + square(9, 2)}, [], "--prediction-label"),
        ({"a.png": square()}, ["--set", "data.label=7"], "has the label 7"),
        ({"a.png": square()}, ["--set", "data.lable=7"], "Did you mean data.label"),
        ({"a.png": square()}, ["--tolerance", "nan"], "--tolerance"),
        ({"a.png": square()}, ["--split", "test"], "no test images"),
        ({}, [], "holds no"),
    ],
)
def test_mistakes_are_named(score, predictions, options, message):
    assert message in score(predictions, {"a.png": square()}, *options, fails=True)


def test_a_label_applies_to_predictions_only_if_they_have_it(score):
    masks = {"a.png": square(0, 1) + square(9, 2), "b.png": square(0, 1)}
    for predictions in (masks, {"a.png": square(9), "b.png": square(value=0)}):
        metrics, _ = score(predictions, masks, "--set", "data.label=2")
        assert (metrics["dice_mean"], metrics["empty_masks"]) == (1, 1)


@pytest.mark.parametrize("name", ["metrics.json", "per_image.csv", "report.html"])
def test_users_files_are_kept(score, tmp_path, name):
    mine = save(tmp_path / "out", {}) / name
    mine.write_text('{"job": "mine"}')
    assert "Choose another --out" in score({"a.png": square()}, {"a.png": square()}, fails=True)
    assert mine.read_text() == '{"job": "mine"}'


def test_score_needs_no_jax(phantoms, tmp_path):
    program = "import sys; sys.modules['jax'] = None; from medseg_jax import cli; cli.main()"
    arguments = ["score", phantoms / "masks", phantoms, "--out", tmp_path]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert results(tmp_path)[0]["n"] == 11


def test_volumes_are_scored_whole_and_in_millimetres(medseg, tiny_run, phantoms, tmp_path):
    affine = np.diag([0.5, 0.8, 3, 1])
    for kind in ("images", "masks"):
        (tmp_path / "data" / kind).mkdir(parents=True)
        slices = [Image.open(path).resize((40, 48), 0) for path in sorted(phantoms.glob(f"{kind}/test*"))]
        for name, part in (("a", slices[:4]), ("b", slices[4:9])):
            nibabel.save(
                nibabel.Nifti1Image(np.dstack(part).astype(np.uint8), affine),
                tmp_path / f"data/{kind}/{name}.nii.gz",
            )
    data, text = tmp_path / "data", f"--set=data.text={PROMPT}"
    medseg("eval", tiny_run, "--data", data, text, "--out", tmp_path / "eval")
    medseg("predict", tiny_run, data / "images", "--text", PROMPT, "--out", tmp_path / "masks")
    for masks in (data, data / "masks"):
        medseg("score", tmp_path / "masks", masks, "--out", tmp_path / f"score-{masks.name}")
        assert_same_results(tmp_path / "eval", tmp_path / f"score-{masks.name}")
    metrics, rows = results(tmp_path / "eval")
    assert metrics["n"] == metrics["measured_mm"] == 2 and rows.keys() == {"a", "b"}
