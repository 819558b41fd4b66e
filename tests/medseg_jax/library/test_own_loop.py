"""A segmenter's module, variables, batches and `save`."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import medseg_jax
from medseg_jax import UserError
from tests.medseg_jax.library.support import SCANS, discs

IMAGE = SCANS[0]["image"]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    pytest.importorskip("torch")
    from tests import repositories

    root = tmp_path_factory.mktemp("encoders")
    swin = repositories.swin(2, image_size=32, window_size=4, embed_dim=8, depths=[1, 1], num_heads=[1, 2])
    return {
        "model.vision": repositories.write_swin_v2(root / "swin", swin),
        "model.text": repositories.write_small_distilbert(root / "bert"),
        "model.image_size": 32,
    }


@pytest.mark.slow
def test_changed_base_weights_are_kept_through_loading_and_init(encoders, tmp_path):
    segmenter = medseg_jax.create("l3seg-tiny", encoders)
    before = segmenter.logits(IMAGE, "the dark lesion")
    variables = jax.jit(lambda tree: tree, donate_argnums=0)(segmenter.variables)
    np.testing.assert_array_equal(segmenter.logits(IMAGE, "the dark lesion"), before)
    for encoder in ("vision", "text"):
        variables["params"][encoder]["embedding_norm"]["bias"] += np.float32(0.5)
    segmenter.save(variables, tmp_path / "model")
    stored = load_file(tmp_path / "model/weights.safetensors")
    assert [name for name in stored if "/text/" in name] == ["params/text/embedding_norm/bias"]

    loaded = medseg_jax.load(tmp_path / "model")
    jax.tree.map(np.testing.assert_array_equal, loaded.variables, variables)
    batch = next(loaded.batches(discs(9, shape=(32, 32), split="val"), 1, split="val"))
    whole = jax.jit(segmenter.module.apply)(variables, *segmenter.inputs(batch))
    np.testing.assert_allclose(loaded.logits(batch.image[0], "disc"), whole[0], atol=1e-4)
    assert np.abs(segmenter.logits(batch.image[0], "disc") - whole[0]).max() > 1e-2

    restarted = medseg_jax.create("l3seg-tiny", {"init": tmp_path / "model"})
    restarted.save(restarted.variables, tmp_path / "again")
    jax.tree.map(np.testing.assert_array_equal, load_file(tmp_path / "again/weights.safetensors"), stored)


def test_a_saved_model_knows_the_images_of_its_batches(tmp_path):
    segmenter, scans = medseg_jax.create("pixels", {"model.image_size": 32}), discs(20)
    batches = list(segmenter.batches(scans, 4, epochs=2))
    assert len(batches) == 10 and len({image.tobytes() for batch in batches for image in batch.image}) == 18
    assert (next(segmenter.batches(scans, 4)).image != batches[0].image).any()
    segmenter.save(segmenter.variables, tmp_path)
    scores = medseg_jax.evaluate(tmp_path, scans + discs(3, seed=9), split="train,test")
    assert (scores["n"], scores["trained_on"]) == (21, 18)


@pytest.mark.slow
def test_simple_vilmedsam_keeps_a_changed_clip_and_makes_its_maps_anew(tmp_path):
    segmenter = medseg_jax.create("vilmedsam-tiny")
    variables, before = segmenter.variables, next(segmenter.batches(SCANS, 1, split="val"))
    variables["params"]["clip"] = jax.tree.map(lambda x: 1.5 * x, variables["params"]["clip"])
    segmenter.save(variables, tmp_path)
    loaded = medseg_jax.load(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, loaded.variables, variables)
    assert (
        next(loaded.batches(SCANS, 1, split="val")).maps["attribution"] != before.maps["attribution"]
    ).any()


def test_saving_refuses_partial_or_broken_variables_and_a_folder_in_use(tmp_path):
    segmenter = medseg_jax.create("pixels", {"model.image_size": 32})
    params = segmenter.variables["params"]
    (tmp_path / "notes.txt").write_text("mine")
    for variables, out, message in (
        (params, tmp_path / "new", "dictionary with params"),
        ({"params": {"kernel": params["kernel"]}}, tmp_path / "new", "at params/bias"),
        ({"params": params | {"bias": np.float32([np.nan])}}, tmp_path / "new", "params/bias is not finite"),
        ({"params": params}, tmp_path, "is not empty"),
    ):
        with pytest.raises(UserError, match=message):
            segmenter.save(variables, out)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
