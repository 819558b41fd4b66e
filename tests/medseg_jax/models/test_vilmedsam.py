"""Simple-ViLMedSAM through the application."""

import csv
import json
import re
import shutil

import jax
import numpy as np
import optax
import pytest
import yaml
from PIL import Image
from safetensors.numpy import load_file

import medseg_jax
from medseg_jax.data.batch import Rows, stack
from medseg_jax.models.extras import EncoderDecoder
from medseg_jax.models.registry import build_model, load_recipe
from medseg_jax.models.vilmedsam import attributor
from medseg_jax.models.vilmedsam.letterbox import clip_square
from medseg_jax.models.vilmedsam.model import ViLMedSAMModel
from medseg_jax.runtime import devices
from medseg_jax.training.trainer import Trainer
from tests.support import relative_error, shared

pytestmark = pytest.mark.usefixtures("without_charts")
QUICK = {"train.epochs": 8}


@medseg_jax.register_model("maps-alone")
class MapsAlone(ViLMedSAMModel):
    """All that happens on the host, around a network that takes no time to compile."""

    def encode(self, variables, batch, **_):
        return None

    def decode(self, variables, features, batch, **_):
        return medseg_jax.Output(
            jax.image.resize(batch.maps["attribution"], batch.image.shape[:3], "nearest")
        )

    def explain(self, *_):
        return {}


@pytest.fixture(scope="module")
def run(tmp_path_factory, phantoms):
    out = tmp_path_factory.mktemp("runs") / "vilmedsam"
    medseg_jax.train("vilmedsam-tiny", phantoms, out, QUICK)
    return out


@pytest.fixture
def scans(phantoms):
    return [Image.open(path).convert("RGB") for path in sorted(phantoms.glob("images/test*"))[:4]]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path / "cache"))


def cached_maps(cache):
    """A map that is computed again is written again."""
    return {path: path.stat().st_mtime_ns for path in cache.glob("entries/maps-*/*.npy")}


def splits_of(run):
    with (run / "splits.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {split: {row["image"] for row in rows if row["split"] == split} for split in ("train", "val")}


def test_a_run_learns_and_validates_on_other_images(run):
    losses = [json.loads(line)["loss"] for line in (run / "history.jsonl").read_text().splitlines()]
    assert np.mean(losses[-4:]) < 0.8 * np.mean(losses[:4])
    splits = splits_of(run)
    assert len(splits["val"]) == 8 and not splits["val"] & splits["train"]
    report = (run / "report.html").read_text("utf-8")
    assert "random CLIP" in report
    maps = ["Initial attribution", "Refined attribution", "Attention to the prompt", "Attention to the image"]
    assert re.findall(r'alt="(.*?)"', report)[-4:] == maps


def test_several_words_encode_the_image_once(run, scans, empty_cache, monkeypatch):
    segmenter = medseg_jax.load(run)
    assert isinstance(segmenter.model, EncoderDecoder)  # So SAM runs once, as test_prediction.py shows.
    apply, clip = attributor._apply, []
    monkeypatch.setattr(attributor, "_apply", lambda *a, **k: clip.append(a[1]) or apply(*a, **k))
    together = segmenter.logits(scans[0].resize((90, 50)), ["lung", "heart", "liver"])
    assert clip.count("features_at") == 1
    assert together.shape == (3, 50, 90) and (together[0] != together[1]).any()
    np.testing.assert_array_equal(together[1], segmenter.logits(scans[0].resize((90, 50)), "heart"))


def test_maps_depend_on_seed_content_and_prompt_alone_and_are_cached(scans, tmp_path, monkeypatch):
    def maps(cache, order, seed=0):
        monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path / cache))
        model = build_model(load_recipe("vilmedsam-tiny", {"seed": seed}))
        inputs = stack([model.preprocessing.inputs(scans[index], None) for index in order])
        return model.batch(Rows(inputs, ["lung"] * len(order))).maps["attribution"]

    first, cached = maps("a", [0, 1, 2]), cached_maps(tmp_path / "a")
    np.testing.assert_array_equal(maps("a", [2, 0]), first[[2, 0]])
    assert len(cached) == 3 and cached_maps(tmp_path / "a") == cached
    assert first.max() > 150 and (first != first.round()).any()
    np.testing.assert_array_equal(maps("b", [2, 0]), first[[2, 0]])
    assert (maps("a", [0], seed=1) != first[:1]).any()


@pytest.mark.slow
def test_each_folder_has_its_own_word_and_bottleneck(medseg, phantoms, tmp_path, empty_cache):
    other = shutil.copytree(phantoms, tmp_path / "other")
    folders = [
        {"path": str(phantoms), "text": "polyp"},
        {"path": str(other), "text": "cyst", "sigma": 3, "layer": 0},
    ]
    recipe = {"extends": "vilmedsam-tiny", "data": {"folders": folders, "shots": 4}, "train": {"epochs": 1}}
    (tmp_path / "two.yaml").write_text(yaml.safe_dump(recipe))
    medseg("train", tmp_path / "two.yaml", "--out", tmp_path / "run", "--set=model.family=maps-alone")
    expected = {("polyp", (0.1, 2, 1)), ("cyst", (0.1, 3, 0))}

    loaded = medseg_jax.load(tmp_path / "run").model.attributor
    assert {(word, loaded.bottleneck(word)) for word in ("polyp", "cyst")} == expected

    # Training left just the maps that these settings give.
    cached, images = cached_maps(tmp_path / "cache"), set.union(*splits_of(tmp_path / "run").values())
    for path in images:
        square = clip_square(Image.open(path).convert("RGB"))
        loaded(square, "cyst" if path.startswith(str(other)) else "polyp")
    assert len(cached) == len(images) and cached_maps(tmp_path / "cache") == cached


@pytest.mark.slow
def test_few_shot_records_a_seeded_choice(medseg, run, phantoms, tmp_path):
    for name in ("a", "b"):
        seed = ["--set", f"seed={name == 'b':d}", "--set", "train.micro_batch_size=8"]
        arguments = [
            "--data",
            phantoms,
            "--init",
            run,
            "--set",
            "train.epochs=1",
            "--set",
            "model.remat=false",
        ]
        medseg("train", "vilmedsam-fewshot", *arguments, *seed, "--out", tmp_path / name)
    a, b = (splits_of(tmp_path / name)["train"] for name in ("a", "b"))
    assert len(a) == len(b) == 10 and a != b and a | b <= splits_of(run)["train"]


@pytest.mark.slow
def test_a_batch_equals_its_accumulated_images_even_with_an_empty_mask(scans):
    model = build_model(load_recipe("vilmedsam-tiny"))
    masks = [np.asarray(scan)[..., 0] > 160 + 100 * (index == 0) for index, scan in enumerate(scans)]
    view = model.preprocessing
    inputs = stack(
        [{**view.inputs(s, None), "mask": view.target(m)} for s, m in zip(scans, masks, strict=True)]
    )
    assert not inputs["mask"][0].any()

    results = []
    for accumulation in (1, 4):
        trainer = Trainer(model, optax.sgd(1.0), 0, devices.data_mesh(), accumulation)
        before = jax.device_get(jax.tree.map(np.array, trainer.state.params))
        loss = trainer.step(model.batch(Rows(inputs, ["lung"] * 4)))["loss"]
        steps = jax.tree.leaves(jax.tree.map(np.subtract, before, jax.device_get(trainer.state.params)))
        results.append((float(loss), np.concatenate([step.ravel() for step in steps])))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    assert relative_error(results[1][1], results[0][1]) < 1e-3


@pytest.mark.slow
def test_ready_made_maps_need_no_clip_or_word_and_frozen_features_are_cached(
    medseg, phantoms, tmp_path, empty_cache
):
    for split in ("train", "val", "test"):
        for source, target in (("images", "images"), ("masks", "labels"), ("masks", "attribution_map")):
            (tmp_path / split / target).mkdir(parents=True)
            for path in sorted(phantoms.glob(f"{source}/{split}*"))[:8]:
                shutil.copy(path, tmp_path / split / target)
    settings = ["--set=model.clip=./no-such-clip", "--set=model.rank=0", "--set=model.flips=false"]
    settings += ["--set=model.decoder=false", "--set=train.learning_rate=5e-3"]
    medseg(
        "train",
        "vilmedsam-tiny",
        "--data",
        tmp_path,
        "--out",
        tmp_path / "run",
        *settings,
        "--set=train.epochs=60",
        "--set=train.validate_every_epochs=60",
    )
    assert len(list(tmp_path.glob("cache/entries/features-*/*.npy"))) == 16

    medseg("eval", tmp_path / "run", "--data", tmp_path, "--out", tmp_path / "scores")
    # Only the map tells which of a scan's three lesions is wanted.
    assert json.loads((tmp_path / "scores/metrics.json").read_text())["dice_mean"] > 0.6
    assert "8 masks" in medseg(
        "predict", tmp_path / "run", tmp_path / "test/images", "--out", tmp_path / "masks"
    )


@pytest.mark.parametrize("method", ["m2ib", "rollout"])
def test_attribute_writes_maps_and_overlays_at_the_images_size(medseg, scans, tmp_path, method):
    scans[0].resize((120, 70)).save(tmp_path / "scan.jpg")
    settings = ["--set=model.clip=random-tiny", f"--set=model.attribution={method}"]
    medseg(
        "attribute", tmp_path / "scan.jpg", "--text", "lung", "heart", *settings, "--out", tmp_path / "out"
    )
    lung, heart = (
        np.asarray(Image.open(tmp_path / f"out/{word}/scan.png")) for word in ("1-lung", "2-heart")
    )
    assert lung.shape == (70, 120) and np.ptp(lung) > 50 and (lung != heart).any() == (method == "m2ib")
    assert Image.open(tmp_path / "out/overlays/1-lung/scan.png").size == (120, 70)


def test_the_search_ranks_its_grid_on_the_validation_split(medseg, phantoms, tmp_path, empty_cache):
    settings = ["--set=model.clip=random-tiny", "--set=model.beta=1"]
    printed = medseg("attribute", phantoms, "--search", *settings, "--out", tmp_path)
    rows = np.loadtxt(tmp_path / "search.csv", delimiter=",", skiprows=1)
    assert len(rows) == 6 and len(cached_maps(tmp_path / "cache")) == 6 * 8
    assert (np.diff(rows[:, 3]) <= 0).all()
    assert f"model.sigma={rows[0, 1]} --set model.layer={rows[0, 2]:.0f}" in printed


def test_the_papers_recipe_trains_the_decoder_and_lora(medseg):
    facts = json.loads(medseg("info", "vilmedsam", "--json"))
    assert facts["trainable_parameters"] == 3_267_522 + 32 * 2 * (2 * 4 * 1280)


@pytest.mark.real_weights
def test_an_imported_checkpoint_gives_the_authors_logits(medseg, tmp_path):
    golden = shared("golden/vilmedsam")
    medseg(
        "convert", golden / "best_model.pth", "--set=model.clip=./no-such-clip", "--out", tmp_path / "model"
    )
    segmenter, case = medseg_jax.load(tmp_path / "model"), load_file(golden / "case.safetensors")
    model, predictor = segmenter.model, segmenter.predictor
    inputs = model.preprocessing.inputs(Image.open(golden / "image.png").convert("RGB"), None)
    batch = model.batch(Rows(stack([{**inputs, "given_map": case["attribution"][0, 0]}]), [""]))

    features = predictor.encode(predictor.variables, batch)
    assert relative_error(features, case["image_embedding"].transpose(0, 2, 3, 1)) < 2e-3
    stored = case["image_embedding"].transpose(0, 2, 3, 1).astype(np.float32)
    torch = pytest.importorskip("torch")
    expected = torch.nn.functional.interpolate(torch.tensor(case["logits"]), 1024, mode="bilinear")[:, 0]
    assert relative_error(predictor.decode(predictor.variables, stored, batch), expected) < 1e-3
