import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from PIL import Image

import medseg_jax
from medseg_jax.metrics.scores import Overlap, summarise
from medseg_jax.models.extras import EncoderDecoder
from medseg_jax.models.l3seg.prompt_encoder import PromptEncoder
from medseg_nn import Bert
from tests.medseg_jax import tiny
from tests.support import relative_error

pytestmark = pytest.mark.usefixtures("without_charts")
PROMPT = "the bright lesion"


@pytest.fixture(scope="module")
def segmenter(trained_run):
    return medseg_jax.load(trained_run)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_eval_scores_the_masks_that_predict_writes(medseg, trained_run, phantoms, tmp_path):
    medseg(
        "eval",
        trained_run,
        "--data",
        phantoms,
        "--split",
        "val,test",
        "--controls",
        "--out",
        tmp_path / "scores",
    )
    rows = read_csv(tmp_path / "scores/per_image.csv")
    images = [phantoms / "images" / f"{row['name']}.png" for row in rows]
    medseg("predict", trained_run, *images, "--prompts", phantoms / "prompts.csv", "--out", tmp_path)

    pairs = [
        [np.asarray(Image.open(f / image.name)) for f in (tmp_path, phantoms / "masks")] for image in images
    ]
    assert {value for prediction, _ in pairs for value in np.unique(prediction)} == {0, 255}
    expected = summarise([Overlap.of(prediction > 0, truth > 0) for prediction, truth in pairs])
    metrics = json.loads((tmp_path / "scores/metrics.json").read_text())
    assert metrics["n"] == 19 and metrics["controls"].keys() == {"empty", "shuffled"}
    assert {key: metrics[key] for key in expected} == expected

    medseg(
        "eval",
        trained_run,
        "--data",
        phantoms,
        "--split=val,test",
        "--set=data.text=",
        "--out",
        tmp_path / "empty",
    )
    empty = json.loads((tmp_path / "empty/metrics.json").read_text())
    assert metrics["controls"]["empty"]["dice_mean"] == empty["dice_mean"] != metrics["dice_mean"]


@pytest.mark.slow
def test_a_result_depends_on_neither_its_batch_nor_the_prompt_bucket(trained_run, phantoms):
    segmenter = medseg_jax.load(trained_run)
    images = [Image.open(path).convert("RGB") for path in sorted(phantoms.glob("images/test*"))[:2]]
    alone = segmenter.logits(images[0], PROMPT)
    predictor = segmenter.predictor
    requests = [predictor.request(images[0], [PROMPT]), predictor.request(images[1], ["dark " * 40, "ring"])]
    assert relative_error(predictor.restore(*next(predictor.stream(requests, 8)))[0], alone) < 1e-5


def test_a_prompt_is_encoded_once_and_never_cut(segmenter):
    class CountingBert(Bert):
        def __call__(self, *arguments):
            jax.debug.callback(lambda: calls.append(1))
            return super().__call__(*arguments)

    usual, calls = segmenter.model.prompts, []
    encoder = PromptEncoder(CountingBert(usual.module.config), usual.params, usual.tokenizer)
    for _ in range(2):
        assert encoder(["word " * 30] * 3)[1].sum() == 3 * 31
    jax.effects_barrier()
    assert len(calls) == 1
    with pytest.raises(medseg_jax.UserError, match="longer than the 512 tokens"):
        encoder(["word " * 600])


def test_threads_get_their_own_prompts_features(trained_run):
    prompts = [f"lesion number {index}" for index in range(16)]
    alone, shared = (medseg_jax.load(trained_run).model.prompts for _ in range(2))
    expected = np.concatenate([alone([prompt])[0] for prompt in prompts])
    with ThreadPoolExecutor(8) as pool:
        found = np.concatenate(list(pool.map(lambda prompt: shared([prompt])[0], prompts * 20)))
        np.testing.assert_array_equal(found, np.tile(expected, (20, 1, 1)))
        # Calls this long are sure to overlap.
        for found in pool.map(lambda _: shared(prompts * 50)[0], range(16)):
            np.testing.assert_array_equal(found, np.tile(expected, (50, 1, 1)))


def test_a_long_prompt_changes_no_other_calls_padding(segmenter):
    """Padding changes a result's last bits, so it must not depend on what other threads have asked."""
    used = segmenter.model.prompts
    encoder = type(used)(used.module, used.params, used.tokenizer)
    before = encoder([PROMPT])
    assert encoder(["word " * 40])[0].shape[1] == 64
    np.testing.assert_equal(encoder([PROMPT]), before)
    encoder.prepare(["word " * 40])
    assert encoder([PROMPT])[0].shape[1] == 64


def test_a_model_in_two_halves_encodes_an_image_once_for_all_its_prompts(phantoms):
    class Halves(EncoderDecoder, tiny.Tiny):
        def encode(self, variables, batch, **_):
            jax.debug.callback(lambda: calls.append(1))
            return batch.image

        def decode(self, variables, features, batch, **options):
            return tiny.Tiny.apply(self, variables, batch.replace(image=features), **options)

    calls = []
    logits = medseg_jax.create(Halves).logits(phantoms / "images/test_000.png", ["lung", "heart", "liver"])
    jax.effects_barrier()
    assert len(calls) == 1 and (logits[0] != logits[1]).any()


def test_paths_pillow_images_and_arrays_agree(segmenter, phantoms):
    path = phantoms / "images/test_000.png"
    expected, grey = segmenter.logits(path, PROMPT), np.asarray(Image.open(path))
    for image in (str(path), Image.open(path), grey, grey.astype(np.uint16) * 257, np.dstack([grey] * 3)):
        np.testing.assert_array_equal(segmenter.logits(image, PROMPT), expected)
    with pytest.raises(medseg_jax.UserError, match="height × width"):
        segmenter.predict(np.zeros((3, 64, 64)), PROMPT)
    with pytest.raises(medseg_jax.UserError, match="needs a prompt"):
        segmenter.predict(path)


def test_predict_goes_past_a_broken_file_and_keeps_every_result_apart(medseg, tiny_run, phantoms, tmp_path):
    scans, scan = tmp_path / "scans", Image.open(phantoms / "images/test_000.png").resize((90, 50))
    scans.mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    scan.save(scans / "a.png")
    scan.save(scans / "a.JPG", exif=exif)
    (scans / "broken.png").write_text("not an image")

    texts = ["--text", PROMPT, "../<b>dark</b>"]
    message = medseg(
        "predict", tiny_run, scans, *texts, "--probabilities", "--out", tmp_path / "out", fails=True
    )
    assert "broken.png" in message
    for folder in ("1-the-bright-lesion", "2-b-dark-b", "overlays/2-b-dark-b", "probabilities/2-b-dark-b"):
        sizes = {path.name: Image.open(path).size for path in (tmp_path / "out" / folder).iterdir()}
        assert sizes == {"a.png.png": (90, 50), "a.JPG.png": (50, 90)}


def test_predict_overwrites_only_its_own_results(medseg, tiny_run, phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    command = ["predict", tiny_run, data / "images/test_000.png", "--text", PROMPT, "--out"]
    for folder in ("images", "masks"):
        assert "not an earlier result" in medseg(*command, data / folder, fails=True)
        assert (data / folder / "test_000.png").read_bytes() == (
            phantoms / folder / "test_000.png"
        ).read_bytes()
    for _ in range(2):
        assert "1 mask" in medseg(*command, tmp_path / "out")


def test_prompts_stay_text_and_unseen_images_are_the_test_split(medseg, tiny_run, phantoms, tmp_path):
    rows = [("train_000", "x"), ("test_000", "<b>x</b>"), ("test_001", "=1+1")]
    lines = [f"{phantoms}/images/{name}.png,{phantoms}/masks/{name}.png,{text}" for name, text in rows]
    (tmp_path / "mine.csv").write_text("\n".join(["image,mask,text", *lines]))
    medseg("eval", tiny_run, "--data", tmp_path / "mine.csv", "--out", tmp_path / "out")
    assert [row["prompt"] for row in read_csv(tmp_path / "out/per_image.csv")] == ["<b>x</b>", "'=1+1"]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>x" not in page and 'src="http' not in page


def test_eval_keeps_other_results_and_says_what_flatters_or_spoils_a_score(
    medseg, tiny_run, phantoms, tmp_path
):
    model = shutil.copytree(tiny_run / "model", tmp_path / "model")
    assert "trained on 60 of these" in medseg("eval", model, "--data", phantoms, "--split", "train")
    for text in ("a", "b", "a"):
        medseg("eval", model, "--data", phantoms, "--set", f"data.text={text}")
    assert sorted(p.name for p in tmp_path.glob("*/phantoms*")) == [
        "phantoms-test",
        "phantoms-test-2",
        "phantoms-train",
    ]
    assert not list(model.rglob("*.html"))
    assert "of another job" in medseg("eval", model, "--data", phantoms, "--out", tiny_run, fails=True)
    assert "has the label 2" in medseg("eval", model, "--data", phantoms, "--set", "data.label=2", fails=True)


def test_a_model_folder_is_portable_and_versioned(medseg, segmenter, trained_run, phantoms, tmp_path):
    moved, image = (
        shutil.copytree(trained_run / "model", tmp_path / "moved"),
        phantoms / "images/test_000.png",
    )
    np.testing.assert_array_equal(
        medseg_jax.load(moved).logits(image, PROMPT), segmenter.logits(image, PROMPT)
    )
    with pytest.raises(medseg_jax.UserError, match="rank was fixed"):
        medseg_jax.load(moved, {"model.rank": 4})
    description = json.loads((moved / "model.json").read_text("utf-8"))
    (moved / "model.json").write_text(json.dumps(description | {"format_version": 99}))
    assert "has format 99" in medseg("eval", moved, "--data", phantoms, fails=True)
