"""The two promises: what release 0.1.0 stored still opens, and the Python of its manual still runs.

Its code comes from this repository's history, and writes everything afresh, so no weights are kept here.
"""

import csv
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from PIL import Image

import medseg_jax
from conversion import load_pretrained
from conversion.twins.exported import load_exported
from tests import repositories
from tests.conversion.support import FIXTURES, assert_parity
from tests.medseg_jax.runs import losses

pytestmark = pytest.mark.slow

COMMIT = "4da5778"
HERE = Path(__file__).parent
PROMPT = "the dark lesion"
# As in write_with_first_release.py.
DATA = "runs/demo/phantoms"
QUICK = {"train.epochs": 3, "train.batch_size": 4}
SET_QUICK = [f"--set={key}={value}" for key, value in QUICK.items()]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The release's files."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone whose history has commit {COMMIT}")
    folder = tmp_path_factory.mktemp("source")
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    """The folder that the release has worked in."""
    folder = tmp_path_factory.mktemp("written")
    swin = repositories.swin(1, image_size=32, window_size=4, embed_dim=8, depths=[1, 1], num_heads=[1, 2])
    repositories.write_swin_v2(folder / "swin", swin)
    repositories.write_small_distilbert(folder / "bert")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
        folder / "scan.png"
    )
    (folder / "study.yaml").write_text("{title: One run, recipe: l3seg-tiny, seeds: [0], rows: [name: All]}")
    own = {"PYTHONPATH": str(source), "MEDSEG_CACHE": str(tmp_path_factory.mktemp("cache"))}
    command = [sys.executable, HERE / "released/write_with_first_release.py", source]
    subprocess.run(command, cwd=folder, env=os.environ | own, check=True)
    return folder


@pytest.fixture
def stored(written, tmp_path, monkeypatch):
    """The test works in a copy of its own."""
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "copy"))


def assert_logits_of(run, actual):
    expected = np.load(f"logits-{run}.npy")
    assert_parity(actual - expected.mean(), expected - expected.mean())


def read_masks(folder):
    return np.stack([Image.open(file) for file in sorted(Path(folder).glob("*.png"))]) > 0


def assert_same_masks(actual):
    """Rounding may move a pixel that lies on the threshold."""
    expected = read_masks("masks")
    assert 0.01 < expected.mean() < 0.99
    assert actual.shape == expected.shape and np.mean(actual != expected) < 1e-5


def manual_code(source, page, heading, block=0):
    section = (source / page).read_text("utf-8").partition(f"# {heading}\n")[2]
    return re.findall(r"```python\n(.*?)```", section, re.S)[block]


def run_manual(source, page, heading, block=0, **given):
    """Returns the block's variables."""
    exec(manual_code(source, page, heading, block), given)
    return given


def export(medseg, run, exporter):
    """Makes the manual's `exported`."""
    shutil.rmtree("exported", ignore_errors=True)
    if exporter == "release":
        shutil.move(f"exports/{run}", "exported")
    else:
        medseg("export", f"runs/{run}", "--to", "pytorch", "--out", "exported")


@pytest.mark.usefixtures("stored")
class TestWhatItStored:
    def test_a_run_gives_the_same_masks(self, medseg):
        medseg("predict", "runs/demo", f"{DATA}/images", "--text", "lesion", "--out", "again")
        assert_same_masks(read_masks("again"))
        masks = medseg_jax.load("runs/demo").predict_each(f"{DATA}/images", "lesion")
        assert_same_masks(np.stack(list(masks)))

    @pytest.mark.parametrize("run", ["demo", "mine", "words"])
    def test_a_model_and_its_export_give_the_same_logits(self, medseg, run):
        medseg("convert", f"exports/{run}", "--out", "back")
        for model in (shutil.move(f"runs/{run}/model", "moved"), "back"):
            assert_logits_of(run, medseg_jax.load(model).logits("scan.png", PROMPT))

    def test_a_converted_encoder_is_its_source(self):
        (module, variables), (original, expected) = load_pretrained("converted"), load_pretrained("swin")
        assert module.config == original.config
        np.testing.assert_equal(variables, expected)

    def test_prepared_data_gives_the_same_scores(self):
        scores = medseg_jax.evaluate("runs/demo", "prepared/phantoms")
        expected = json.loads(Path("scores/metrics.json").read_text())
        for key in ("n", "dice_mean", "dice_pooled", "iou_mean", "iou_pooled"):
            assert scores[key] == pytest.approx(expected[key], rel=1e-3)

    def test_an_interrupted_run_ends_as_it_would_have(self, medseg):
        run, finished = Path("runs/interrupted"), Path("runs/demo")
        before = (run / "history.jsonl").read_text()
        assert len(losses(run)) == len(losses(finished)) // 2
        medseg("train", "l3seg-tiny", "--data", DATA, *SET_QUICK, "--out", run)
        assert json.loads((run / "run.json").read_text())["format_version"] > 1
        assert (run / "history.jsonl").read_text().startswith(before)  # Its times too: no step was redone.
        np.testing.assert_allclose(losses(run), losses(finished), rtol=1e-5)
        for file in ("model/weights.safetensors", "model-last/weights.safetensors"):
            actual, expected = (safetensors.numpy.load_file(each / file) for each in (run, finished))
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)

    def test_a_finished_run_takes_no_further_step(self):
        """The prepared data counts as the same as the folder that it trained on."""
        steps = []
        segmenter = medseg_jax.train(
            "l3seg-tiny", "prepared/phantoms", "runs/demo", QUICK, on_step=steps.append
        )
        assert not steps
        assert_logits_of("demo", segmenter.logits("scan.png", PROMPT))

    def test_a_finished_study_has_nothing_left_to_do(self, medseg):
        def state():
            results = {path: path.stat().st_mtime_ns for path in Path("study/runs").rglob("*")}
            (row,) = csv.DictReader(Path("study/study.csv").read_text().splitlines())
            return results, row | {"departures": sorted(row["departures"].split())}

        before = state()
        medseg("study", "study.yaml", "--data", DATA, *SET_QUICK, "--out", "study")
        assert state() == before


class TestItsManual:
    def test_no_block_is_left_out_here(self, source):
        pages = [source / "README.md", *source.glob("docs/*.md")]
        counts = {page.name: page.read_text("utf-8").count("```python") for page in pages}
        assert {name: n for name, n in counts.items() if n} == {
            "README.md": 1,
            "python.md": 5,
            "conversion.md": 6,
        }
        assert len(list(source.glob("examples/*.py"))) == 3

    def test_the_readme(self, source, stored):
        shutil.copy("scan.png", "new_scan.png")
        assert run_manual(source, "README.md", "medseg-jax")["mask"].shape == (32, 32)

    def test_a_trained_model(self, source, stored):
        result = run_manual(source, "docs/python.md", "A trained model")
        assert result["mask"].dtype == bool
        assert np.mean(result["mask"] != result["dark"]) < 1e-3
        assert np.mean(result["mask"] != (result["probabilities"] > 0.5)) < 1e-3
        with pytest.raises(medseg_jax.UserError):
            medseg_jax.load("runs/none", {"model.remat": True})

    @pytest.mark.parametrize(
        ("heading", "result"),
        [
            ("L³ on your own model", lambda names: names["gradients"]["layers_0"]["l3"]),
            ("L³Seg and the pure train step", lambda names: names["metrics"]),
            ("Simple-ViLMedSAM and M2IB", lambda names: names["logits"]),
        ],
        ids=["adapters", "step", "m2ib"],
    )
    def test_the_pure_functions(self, source, heading, result):
        leaves = jax.tree.leaves(result(run_manual(source, "docs/python.md", heading)))
        assert leaves and all(np.isfinite(leaf).all() for leaf in leaves)

    def test_the_allocator_before_jax(self, source):
        block = manual_code(source, "docs/python.md", "Speed on a CPU")
        program = f"{block}\nimport sys\nassert 'jax' not in sys.modules"
        subprocess.run([sys.executable, "-c", program], cwd=HERE.parents[1], check=True)

    def test_loading_encoders(self, source, tmp_path, monkeypatch):
        """A folder of the same name stands in for the hub's SAM."""
        monkeypatch.chdir(tmp_path)
        Path("facebook/sam-vit-base").mkdir(parents=True)
        shutil.copy(FIXTURES / "meta_sam.pth", "facebook/sam-vit-base/pytorch_model.bin")
        sizes = {"vocab_size": 9, "hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 8}
        torch.save(transformers.BertModel(transformers.BertConfig(**sizes)).state_dict(), "bert.pt")
        assert run_manual(source, "docs/conversion.md", "In Python")["module"].config.heads == 12

    @pytest.mark.parametrize("exporter", ["release", "today"])
    def test_l3seg_in_pytorch(self, source, stored, medseg, exporter):
        export(medseg, "mine", exporter)
        assert_logits_of(
            "mine", run_manual(source, "docs/conversion.md", "L³Seg in PyTorch")["logits"].detach()
        )

    def test_the_ids_of_a_model_without_a_tokenizer(self, stored):
        """The manual gives this line in its text."""
        segmenter = medseg_jax.load("runs/demo")
        ids = torch.tensor([segmenter.model.prompts.tokenizer(PROMPT)])
        image = Image.open("scan.png").resize((64, 64))
        settings = json.loads(Path("exports/demo/export.json").read_text())["preprocessing"]
        pixels = torch.tensor((np.asarray(image) / 255 - settings["mean"]) / settings["std"]).float()
        logits = load_exported("exports/demo")(pixels.permute(2, 0, 1)[None], ids, ids >= 0)[0]
        assert_parity(logits.detach(), segmenter.logits(image, PROMPT))

    def test_vilmedsam_in_pytorch(self, source, stored, medseg):
        medseg("attribute", "scan.png", "--text", "polyp", "--set=model.clip=random-tiny", "--out", "maps")
        results = []
        for exporter in ("release", "today"):
            export(medseg, "words", exporter)
            results.append(run_manual(source, "docs/conversion.md", "Simple-ViLMedSAM in PyTorch")["logits"])
        assert results[0].shape == (64, 64) and torch.equal(*results)

    def test_stablehlo(self, source, stored, medseg):
        medseg("export", "runs/mine", "--to", "stablehlo", "--out", "served")
        inputs = run_manual(source, "docs/conversion.md", "StableHLO", block=1)["inputs"]
        assert_logits_of(
            "mine", run_manual(source, "docs/conversion.md", "StableHLO", inputs=inputs)["logits"][0]
        )

    def test_the_authors_format(self, source, medseg, tmp_path, monkeypatch):
        settings = {"sam": str(FIXTURES / "meta_sam.pth"), "image_size": 32, "preprocessing": "authors"}
        segmenter = medseg_jax.create("vilmedsam-tiny", {"model": settings})
        segmenter.save(segmenter.variables, tmp_path / "model")
        medseg("export", tmp_path / "model", "--to", "authors", "--out", tmp_path / "theirs")
        monkeypatch.chdir(tmp_path / "theirs")
        factors = torch.load("lora/best_model.pth").keys()
        sam = torch.nn.ModuleDict({name: torch.nn.PReLU() for name in ("image_encoder", "mask_decoder")})
        run_manual(source, "docs/conversion.md", "The authors' format", torch=torch, sam=sam)
        assert torch.load("lora/best_model.pth").keys() == {*factors, "mask_decoder.weight"}

    def test_the_examples(self, source, tmp_path, monkeypatch, capsys):
        def run(name):
            return runpy.run_path(str(source / "examples" / name))

        adapting = run("adapt_your_model.py")["losses"]
        assert adapting[-1] < 0.1 * adapting[0]
        assert run("vmap_examples_and_seeds.py")["norms"].argmax() == 5
        Image.radial_gradient("L").save(scan := tmp_path / "scan.png")
        monkeypatch.setattr(sys, "argv", ["", str(scan), str(FIXTURES / "microsoft_swin.pth")])
        run("inspect_features.py")
        assert capsys.readouterr().out.count("_block_") == 6
