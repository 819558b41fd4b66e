"""Scores that say what the model has met, and runs that keep their splits."""

import csv
import json
import shutil

import numpy as np
import pytest
from etils import epath
from PIL import Image

import medseg_jax
from medseg_jax import UserError
from medseg_jax.config.recipes import override
from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data import drawing
from medseg_jax.data.batch import IGNORED
from medseg_jax.data.known_patients import with_patients
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.data.records import read_records
from medseg_jax.data.splits import split_for_training
from medseg_jax.data.store import prepare
from medseg_jax.evaluation.listing import list_for_scoring
from medseg_jax.models.examples import training_splits
from medseg_jax.studies.datasets import Dataset, with_test_split
from medseg_jax.studies.trainings import plan_training
from medseg_jax.training.run import Run
from medseg_jax.training.stored_splits import write_splits
from tests.medseg_jax.library.support import discs, train

pytestmark = pytest.mark.usefixtures("without_charts")
SETTINGS = {"train.epochs": 1, "data.text": "trained", "data.validation_fraction": 0.2}


def write(folder, records):
    for kind in ("image", "mask"):
        (folder / f"{kind}s").mkdir(parents=True)
        for index, record in enumerate(records):
            Image.fromarray(record[kind]).save(folder / f"{kind}s/{index}.png")
    return folder


def visit(seed, **fields):
    return [record | {"patient": f"Smith{i}"} | fields for i, record in enumerate(discs(10, seed))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        data = visit(0) + visit(1, split="test")[:5]
        return train(tmp_path_factory.mktemp("run"), SETTINGS | {"train.epochs": 8}, data=data)


def test_a_run_knows_its_patients_and_its_model_does_not(model, tmp_path):
    scores = medseg_jax.evaluate(model, visit(2) + discs(3, 9), split="train,val")
    assert (scores["n"], scores["trained_on"], scores["validated_on"]) == (10, 8, 2)
    assert scores["overlap"] == {"copies": 0, "near_duplicates": 0, "patients": 8}
    assert "ID: 10 more" in medseg_jax.evaluate(model, visit(2) + discs(3, 9))["remarks"][0]
    trained = [visit(2)[int(row["name"][7:])] for row in scores.per_image if row["split"] == "train"]
    with pytest.raises(UserError, match="met every image"):
        medseg_jax.evaluate(model, trained)
    passed_on = shutil.copytree(model.folder, tmp_path / "model")
    assert "patient" not in (passed_on / "model.json").read_text()
    assert "is unknown" in medseg_jax.evaluate(passed_on, visit(2))["remarks"][0]


def test_overlap_and_the_choice_of_the_model_reach_the_files(model, tmp_path):
    page = (model.folder.parent / "report.html").read_text("utf-8")
    assert "of the test images, so their scores are too high" in page and "chose the model had 2" in page
    assert model.folder.parent.name not in page
    assert (model.validation["trained_on"], model.validation["validated_on"]) == (0, 2)
    shifted = [record | {"image": np.roll(record["image"], 2, 1), "patient": None} for record in visit(0)]
    data = visit(0, split="train") + [record | {"split": "test"} for record in shifted]
    medseg_jax.evaluate(model, data, out=tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text())["overlap"]["near_duplicates"] == 8
    assert "near-duplicates of 8" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(UserError, match="another `out`"):
        medseg_jax.evaluate(model, discs(2, 9, split="test"), out=tmp_path)


def test_patients_numbered_alike_are_not_taken_for_the_same_unasked(tmp_path):
    def numbered(count, seed, **fields):
        return [record | {"patient": i + 1} | fields for i, record in enumerate(discs(count, seed))]

    trained = train(tmp_path, SETTINGS, data=numbered(5, 0))
    assert medseg_jax.evaluate(trained, numbered(5, 0))["n"] == 1
    with pytest.raises(UserError, match="same numbers"):
        medseg_jax.evaluate(trained, numbered(7, 1))
    scores = medseg_jax.evaluate(trained, numbered(7, 1), split="test")
    assert scores["n"] == 2 and "own prompts were used" in scores["remarks"][-1]

    given = numbered(2, 2, split="val") + discs(2, 3, split="train")
    data_sets = [prepare(read_records(each, DataSettings()), Stretch(8)) for each in (given, numbered(2, 4))]
    with pytest.raises(UserError, match="No image of second is left"):
        training_splits(trained.recipe, ["first", "second"], data_sets, {})


@pytest.mark.parametrize("file", ["run.json", "patients.json"])
def test_a_gutted_record_gets_one_message(tmp_path, file):
    (tmp_path / file).write_text('{"format_version": 1}')
    with pytest.raises(UserError, match="damaged or was edited"):
        Run(epath.Path(tmp_path)).begun() or with_patients({}, epath.Path(tmp_path / "model"))


def test_a_given_validation_split_needs_a_target(tmp_path):
    empty = [record | {"mask": record["mask"] & False} for record in discs(2, 1, split="val")]
    with pytest.raises(UserError, match="Every validation mask"):
        train(tmp_path, data=discs(4, split="train") + empty)


def test_new_data_keeps_its_prompts_and_a_given_word_wins(model, tmp_path):
    def cases(data, overrides=None):
        return list_for_scoring(override(model.recipe, overrides or {}), data, overrides or {})[1].cases

    folder = write(tmp_path, discs(2))
    shutil.copytree(folder / "masks", folder / "attribution_map")
    assert cases(discs(1))[0].prompts == ("disc",)
    assert all(case.prompts == ("trained",) and case.attribution for case in cases(folder))
    assert all(c.prompts == ("given",) and not c.attribution for c in cases(folder, {"data.text": "given"}))


def test_a_studys_target_gets_one_rule_for_all_its_images(model, tmp_path):
    folder = write(tmp_path, [record | {"image": np.uint16(9) * record["image"]} for record in discs(2)])
    changes = {"data.folders": [{"path": str(folder)}]}
    _, listing = list_for_scoring(override(model.recipe, changes), folder, changes)
    assert {case.window for case in listing.cases} == {"robust"}


@pytest.mark.parametrize("key", ["data.shots", "data.validation_fraction", "checkpoint.every_steps", "seed"])
def test_a_setting_that_scoring_ignores_is_refused(model, key):
    with pytest.raises(UserError, match=f"{key} has no effect"):
        medseg_jax.evaluate(model.folder, discs(1), overrides={key: 0 if "fraction" in key else 1})


@pytest.mark.parametrize("resolution", ["image", "model"])
def test_ignored_pixels_count_for_nothing(model, resolution):
    mask = np.full((32, 32), 255, np.uint8)
    mask[:4, :4] = 1
    data = [{"image": np.full((32, 32), grey, np.uint8), "mask": mask} for grey in (0, 255)]
    scores = medseg_jax.evaluate(model, data, resolution=resolution, overrides={"data.ignore": 255})
    assert sorted((row["predicted_pixels"], row["true_pixels"]) for row in scores.per_image) == [
        (0, 16),
        (16, 16),
    ]


def test_ignored_pixels_are_marked_and_are_no_target(model, tmp_path):
    folder = write(tmp_path, [r | {"mask": np.uint8(255) * r["mask"]} for r in discs(1, 9)])
    (example,) = prepare(read_cases(Folder(path=str(folder)), DataSettings(ignore="255")), Stretch(8))
    assert set(np.unique(example.read()[0]["mask"])) == {0, IGNORED} and not example.has_truth()
    with pytest.raises(UserError, match="target left"):
        medseg_jax.evaluate(model, folder, overrides={"data.ignore": 255})


def test_a_run_resumes_with_its_splits_wherever_its_data_lies(tmp_path, monkeypatch):
    def splits():
        return [row[:2] for row in csv.reader((tmp_path / "run/splits.csv").read_text().splitlines())]

    train(tmp_path / "run", SETTINGS, data=(folder := write(tmp_path / "data", discs(10))))
    before, rank = splits(), drawing.rank
    monkeypatch.setattr(drawing, "rank", lambda name, seed: rank(name, seed + 1))
    train(tmp_path / "run", SETTINGS, data=(folder := folder.rename(tmp_path / "moved")))
    assert splits() == before
    for kind in ("images", "masks"):
        shutil.copy(folder / kind / "0.png", folder / kind / "new.png")
    with pytest.raises(UserError, match="images and masks differed"):
        train(tmp_path / "run", SETTINGS, data=folder)


def test_a_study_keeps_its_test_split_and_its_shares(model, tmp_path, monkeypatch):
    folder, runs = Folder(path=str(write(tmp_path / "data", discs(20)))), epath.Path(tmp_path / "runs")
    whole = Dataset("data", folder, prepare(read_cases(folder, DataSettings()), Stretch(8)))

    def plan():
        dataset = with_test_split(whole, DataSettings(), runs)
        return dataset, plan_training(model.recipe, [dataset], {}, runs, share=0.5)

    # As a release that drew otherwise.
    monkeypatch.setattr(drawing._Draw, "without_leaks", lambda draw: set(list(draw.free)[:7]))
    dataset, training = plan()
    write_splits(runs / training.name, split_for_training(dataset.examples, 0.2, 0))
    monkeypatch.undo()
    assert [e.row for e in plan()[0].part("test")] == [*range(7)] and plan()[1].name == training.name
