"""A model keeps the way that it read its images: when loaded, resumed or trained further."""

import json

import jax
import numpy as np
import pytest

import medseg_jax
from medseg_jax.config.recipes import with_model_of
from medseg_jax.data.batch import IGNORED, Batch
from medseg_jax.inference.segmenter import _paired
from medseg_jax.models.registry import load_recipe
from medseg_jax.training.objective import augment, weighted_loss
from tests.medseg_jax.library.support import SCANS, losses, train

DEEP = [record | {"image": record["image"] * np.float32(3.3) + 40} for record in SCANS]


def test_a_model_of_scans_records_its_rule_and_outliers_leave_its_mask(tmp_path):
    train(tmp_path / "run", data=DEEP)
    segmenter, image = medseg_jax.load(tmp_path / "run"), DEEP[-1]["image"]
    assert segmenter.window == "robust"
    spoilt, plain = image.copy(), segmenter.predict(image)
    spoilt[0, 0] = 20 * image.max()
    assert 0.05 < plain.mean() < 0.5
    for other in (spoilt, image * 4.7, image / 4.7):
        assert (segmenter.predict(other) != plain).mean() < 0.003
    assert train(tmp_path / "run", data=DEEP).window == "robust"


def test_a_loop_of_ones_own_saves_the_rule_of_its_batches(tmp_path):
    segmenter = medseg_jax.create("pixels", {"model.image_size": 32})
    segmenter.batches(DEEP, 4)
    segmenter.save(segmenter.variables, tmp_path / "model")
    assert segmenter.window == medseg_jax.load(tmp_path / "model").window == "robust"
    with pytest.raises(medseg_jax.UserError, match="not set"):
        segmenter.predict_each([DEEP[0]["image"]] * 2, {"left", "right"})


def test_a_run_of_an_earlier_format_resumes_with_the_rule_that_it_had(tmp_path):
    train(tmp_path / "run", {"data.window": "bit_depth"}, data=DEEP)
    before, file = losses(tmp_path / "run"), tmp_path / "run" / "run.json"
    record = json.loads(file.read_text()) | {"format_version": 2}
    record["recipe"]["data"]["window"] = None
    file.write_text(json.dumps(record))
    assert train(tmp_path / "run", data=DEEP).window == "bit_depth" and losses(tmp_path / "run") == before
    assert json.loads(file.read_text())["recipe"]["data"]["window"] == "bit_depth"


def test_init_inherits_the_window_unless_another_is_given(tmp_path):
    first = train(tmp_path / "first", {"data.window": "400,700"}, data=DEEP)
    second = train(tmp_path / "second", {"train.learning_rate": 1e-6}, data=DEEP, init=tmp_path / "first")
    assert second.window == (400, 700)
    assert second.validation["dice_mean"] == pytest.approx(first.validation["dice_mean"], abs=0.01)
    assert medseg_jax.create("pixels", {"init": tmp_path / "first", "data.window": "ct"}).window == "ct"


def test_init_inherits_how_attribution_maps_are_made():
    trained, new = load_recipe("vilmedsam", {"model.beta": 2, "model.layer": 7}), load_recipe("vilmedsam")
    model = with_model_of(new, trained, ["model.layer"]).model
    assert (model.beta, model.layer) == (2, new.model.layer)


def test_a_records_own_prompt_is_taken_and_a_given_one_wins():
    records = [{"image": "a", "text": "own"}, {"image": "b", "text": ""}]
    assert [text for _, text in _paired(records, [None, None])] == ["own", None]
    assert [text for _, text in _paired(records, ["given", "given"])] == ["given", "given"]


def test_ignored_pixels_move_with_the_image_and_teach_nothing():
    settings = {"data.ignore": 255, "augment.flip_horizontal": 1, "loss.focal": 1, "loss.tversky": 1}
    model = medseg_jax.create("pixels", settings).model
    mask = np.zeros((2, 8, 8), np.uint8)
    mask[..., :2], mask[..., 2:4] = 1, IGNORED
    moved = augment(model, {}, jax.random.key(0), Batch(np.zeros((2, 8, 8, 3)), mask))
    assert (moved.mask == mask[..., ::-1]).all() and not moved.maps
    gradient = jax.jit(jax.grad(lambda x: weighted_loss(model.recipe, {}, x, mask)))(np.ones((2, 8, 8)))
    np.testing.assert_array_equal(gradient == 0, mask == IGNORED)
