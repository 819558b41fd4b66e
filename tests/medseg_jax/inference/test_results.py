"""What `predict`, `attribute`, `eval` and `score` may replace, and what they leave."""

import json
import shutil
import types

import nibabel
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import medseg_jax
from medseg_jax import UserError
from medseg_jax.data.overlays import thumbnail
from medseg_jax.inference import attribute as attributing
from medseg_jax.inference import predict as predicting
from medseg_jax.inference.writer import ResultWriter
from medseg_jax.metrics.results import Scores
from medseg_jax.storage.hashes import fingerprint
from tests.medseg_jax.data.scans import SECRET, noise, write_png, write_volume

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two that differ in their weights alone."""
    folder = tmp_path_factory.mktemp(SECRET)
    segmenter = medseg_jax.create("tiny", {"train.batch_size": 1})
    variables = segmenter.variables
    for name in ("first", "second"):
        variables["params"]["head"]["bias"] += 0.1
        segmenter.save(variables, folder / name)
    return {folder / name: medseg_jax.load(folder / name) for name in ("first", "second")}


@pytest.fixture
def scans(tmp_path):
    for seed, name in enumerate("ab"):
        write_png(tmp_path / f"scans/{name}.jpg", noise(seed, 20, 30))
    return tmp_path / "scans"


@pytest.fixture
def predict(models, scans, tmp_path, monkeypatch):
    """It spares each call the compiling."""
    monkeypatch.setattr(predicting, "load", lambda run, _: models.get(run) or medseg_jax.load(run))

    def run(
        *inputs, model=None, texts=("lung",), table=None, out=tmp_path / "out", more=False, settings=None
    ):
        model, inputs = model or next(iter(models)), list(map(str, inputs or [scans]))
        return predicting.predict(model, inputs, texts, table, out, more, settings or {})

    return run


@pytest.fixture
def attribute(scans, tmp_path, monkeypatch):
    class Attributor(attributing.Attributor):
        clip = types.SimpleNamespace(reference=None, tokenizer=len)

        def __call__(self, *_):
            return np.ones((8, 8), np.float32)

    monkeypatch.setattr(attributing, "Attributor", Attributor)
    return lambda settings: attributing.attribute([str(scans)], ["lung"], tmp_path / "out", settings)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(reason, folder, work):
    before = files_in(folder)
    with pytest.raises(UserError, match=reason):
        work()
    assert files_in(folder) == before


def resave(path, pixels, **texts):
    """As an editor that keeps a PNG's texts."""
    info = PngImagePlugin.PngInfo()
    for key, text in (Image.open(path).text | texts).items():
        info.add_text(key, text)
    Image.fromarray(pixels).save(path, pnginfo=info)


def test_a_corrected_mask_stays_and_stops_no_other_image(predict, scans, tmp_path):
    predict(scans / "b.jpg")
    resave(tmp_path / "out/b.png", ~np.asarray(Image.open(tmp_path / "out/b.png")))
    assert_refused("b.png has been changed", tmp_path, predict)
    assert predict(scans / "a.jpg").written == 1


@pytest.mark.parametrize("name", ["v.nii", "v.nii.gz"])
def test_a_corrected_volume_stays(predict, tmp_path, name):
    scan = write_volume(tmp_path / name, noise(0, 2, 20, 30))
    assert [predict(scan).written for _ in range(2)] == [1, 1]
    mask = nibabel.load(tmp_path / "out" / name, mmap=False)
    nibabel.save(
        nibabel.Nifti1Image(1 - np.asarray(mask.dataobj), None, mask.header), tmp_path / "out" / name
    )
    assert_refused("has been changed", tmp_path, lambda: predict(scan))


def test_a_mask_that_is_corrected_while_the_job_runs_stays(predict, tmp_path, monkeypatch):
    predict()
    write, mask, corrected = ResultWriter.write, tmp_path / "out/a.png", noise(9, 20, 30)
    monkeypatch.setattr(ResultWriter, "write", lambda *args: resave(mask, corrected) or write(*args))
    with pytest.raises(UserError, match="has been changed"):
        predict()
    np.testing.assert_array_equal(Image.open(mask), corrected)


def test_another_model_prompt_image_or_command_changes_nothing(predict, attribute, models, scans, tmp_path):
    predict(scans / "a.jpg", more=True)
    _, second = models
    for reason, work in [
        ("another job", lambda: predict(model=second)),
        ("another job", lambda: predict(scans / "b.jpg", model=second)),
        ("another job", lambda: attribute({})),
        ("other prompts", lambda: predict(texts=["heart"])),
        ("other prompts", lambda: predict(texts=["lung", "heart"])),
    ]:
        assert_refused(reason, tmp_path, work)
    (tmp_path / "out/a.png").unlink()
    shutil.rmtree(tmp_path / "out/overlays")
    write_png(scans / "a.jpg", noise(7, 20, 30))
    assert_refused("probabilities/a.png is the result for another image", tmp_path, predict)


def test_folders_of_earlier_prompts_are_not_left_beside_new_results(predict, tmp_path):
    predict(texts=["lung", "heart"])
    for texts in (["lung"], ["liver", "spleen"]):
        assert_refused("other prompts", tmp_path, lambda texts=texts: predict(texts=texts))


def test_the_same_job_goes_on_wherever_its_files_lie(predict, models, scans, tmp_path):
    predict(scans / "a.jpg")
    model = shutil.copytree(next(iter(models)), tmp_path / "model")
    scans, out = scans.rename(tmp_path / "moved"), (tmp_path / "out").rename(tmp_path / "renamed")
    (out / "overlays/a.png").unlink()
    assert predict(scans, model=model, out=out, more=True).written == 2
    assert predict(write_png(tmp_path / "c.png", noise(5, 9, 9)), texts=["heart"], out=out).written == 1


def test_a_result_of_an_earlier_release_stays(predict, scans, tmp_path):
    mask = write_png(tmp_path / "out/a.png", noise(0, 20, 30))
    resave(mask, noise(0, 20, 30), Software=f"medseg-jax {fingerprint(str(scans / 'a.jpg'))[:6]}")
    assert_refused("earlier release", tmp_path, predict)


def test_masks_among_the_images_are_not_segmented(predict, scans):
    predict(out=scans)
    before = files_in(scans)
    assert predict(out=scans).written == predict(*scans.iterdir(), out=scans).written == 2
    assert files_in(scans) == before
    write_png(scans / "a.png", noise(3, 20, 30) > 99)  # An editor that drops the seal.
    assert_refused("a.png exists", scans, lambda: predict(out=scans))
    assert predict().written == 2


def test_a_tables_text_is_in_no_name_and_no_file(predict, tmp_path):
    table, out = tmp_path / "reports.csv", tmp_path / "out"
    table.write_text(f"image,text\na,{SECRET} one\nb,{SECRET} two\na,{SECRET} three")
    predict(texts=(), table=str(table))
    masks = {"1/a.png", "2/a.png", "1/b.png"}
    assert files_in(out).keys() == masks | {f"overlays/{name}" for name in masks}
    assert not any(SECRET.encode() in content for content in files_in(out).values())
    predict(texts=[f"{SECRET} three"], out=tmp_path / "alone")
    np.testing.assert_array_equal(Image.open(out / "2/a.png"), Image.open(tmp_path / "alone/a.png"))


def test_a_strip_spoils_no_other_result(predict, attribute, scans, tmp_path):
    write_png(scans / "_strip.png", noise(0, 2, 100_000))
    write_png(scans / "thin.png", noise(0, 1, 900))
    for outcome in (attribute({}), predict(out=tmp_path / "masks")):
        assert outcome.written == 3 and ["_strip.png" in failure for failure in outcome.failures] == [True]
    assert thumbnail(Image.open(scans / "thin.png"), 192).size == (192, 1)


@pytest.mark.parametrize("key", ["data.shots", "data.label", "data.text", "checkpoint.every_steps", "seed"])
def test_predict_refuses_a_setting_that_it_would_ignore(predict, key):
    with pytest.raises(UserError, match=f"{key} has no effect"):
        predict(settings={key: "1"})


@pytest.mark.parametrize("settings", [{"model.rank": 2}, {"model.attribution": "rollout", "model.beta": 1}])
def test_attribute_refuses_a_setting_that_it_would_ignore(attribute, settings):
    with pytest.raises(UserError, match="has no effect"):
        attribute(settings)


@pytest.fixture
def data(tmp_path):
    root = tmp_path / SECRET
    for seed, name in enumerate("ab"):
        write_png(root / f"images/{name}.png", noise(seed, 20, 30))
        write_png(root / f"masks/{name}.png", noise(seed, 20, 30) > 99)
    (root / "prompts.csv").write_text("image,text\na,lung\nb,heart")
    return root


def test_controls_are_added_to_a_result_and_never_erased(models, data, tmp_path):
    first, second = models.values()
    for out in (tmp_path / "out", True):
        plain, controlled = (
            medseg_jax.evaluate(first, data, controls=each, out=out) for each in (False, True)
        )
        assert plain.folder == controlled.folder
    assert medseg_jax.evaluate(first, data, out=True).folder != controlled.folder
    assert "controls" in json.loads((controlled.folder / "metrics.json").read_text())
    for model, controls in ((first, False), (second, True)):
        with pytest.raises(UserError, match="another job"):
            medseg_jax.evaluate(model, data, controls=controls, out=tmp_path / "out")
    assert not any(SECRET.encode() in content for content in files_in(tmp_path / "out").values())


@pytest.mark.parametrize("name", ["metrics.json", "per_image.csv", "report.html"])
def test_edited_scores_stay(data, tmp_path, name):
    def score():
        return medseg_jax.score(data / "masks", data, out=tmp_path / "copy")

    medseg_jax.score(data / "masks", data, out=tmp_path / "out")
    assert not any(SECRET.encode() in content for content in files_in(tmp_path / "out").values())
    edited = shutil.copytree(tmp_path / "out", tmp_path / "copy") / name
    score()
    edited.write_bytes(edited.read_bytes() + b" ")
    assert_refused(f"{name} has been changed", tmp_path, score)


def test_scores_of_other_arrays_stay_and_name_no_folder(tmp_path):
    records = [{"image": noise(0, 9, 9), "mask": noise(0, 9, 9) > 99, "name": f"/data/{SECRET}/a.png"}]
    for _ in range(2):
        medseg_jax.score([noise(0, 9, 9) > 50], records, out=tmp_path)
    assert SECRET not in (tmp_path / "report.html").read_text("utf-8")
    assert_refused(
        "another job", tmp_path, lambda: medseg_jax.score([noise(1, 9, 9) > 50], records, out=tmp_path)
    )


def test_a_folder_in_the_working_directory_is_hidden_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / SECRET).mkdir()
    settings = {"model.vision": SECRET, "data.folders": [{"path": SECRET}], "model.text": "hub/name"}
    shown = str(Scores("", {"job": {"set": settings}}, []))
    assert SECRET not in shown and "hub/name" in shown


def test_a_runs_report_holds_no_path(tiny_run, phantoms):
    assert str(phantoms.parent) not in (tiny_run / "report.html").read_text("utf-8")
