"""`medseg export`, the way back, and the manual's lines for using an export."""

import json
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
import torch
from PIL import Image

import medseg_jax
from conversion import ConversionError, read_tensors
from conversion.stablehlo import write_stablehlo
from conversion.twins.exported import load_exported
from medseg_jax.models.l3seg.encoders import SLOTS
from medseg_jax.models.registry import build_model, load_recipe, read_saved_model
from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_jax.porting.authors import from_authors_checkpoint
from medseg_jax.porting.whole_model import load_whole_model, new_folder
from medseg_nn import merge, partition
from tests import repositories
from tests.conversion.support import FIXTURES, assert_parity
from tests.medseg_jax.stored import as_first_version, damaged_descriptions, files_naming
from tests.support import randomised

MANUAL = (Path(__file__).parents[3] / "docs/conversion.md").read_text("utf-8")
PROMPT = "the dark lesion"
ONLY_JAX = """
import sys
sys.modules.update(dict.fromkeys(["conversion", "flax", "l3seg_jax", "medseg_jax", "medseg_nn", "torch"]))
import numpy as np
results = []
for size in (1, 3):
    inputs = [x[:size] for x in np.load("inputs.npz").values()]
    exec(sys.argv[1])
    results.append(logits)
assert program.platforms == ("cpu", "cuda", "tpu")
np.savez("logits.npz", *results)
"""


def manual_code(heading):
    return re.search(r"```python\n(.*?)```", MANUAL.partition(f"# {heading}\n")[2], re.S)[1]


def logits_by_the_manual(heading):
    exec(manual_code(heading), scope := {})
    return scope["logits"].detach()


def saved_with_random_training(folder, name, settings):
    """Training would leave the adapters too near zero for a fault in them to show."""
    segmenter = medseg_jax.create(name, {f"model.{key}": str(value) for key, value in settings.items()})
    segmenter.model.prepare_prompts([PROMPT] if "sam" in settings else [])  # Which loads CLIP.
    variables = segmenter.variables
    trainable, _ = partition(variables["params"], segmenter.trainable_mask(variables["params"]))
    trained = randomised({"params": trainable, "batch_stats": variables["batch_stats"]})
    segmenter.save(merge(variables, trained), folder)
    return folder


@pytest.fixture(scope="module")
def l3seg(tmp_path_factory):
    """With LoRA, on Swin V1 and DistilBERT."""
    root = tmp_path_factory.mktemp("l3seg")
    swin = repositories.swin(1, image_size=32, window_size=4, embed_dim=8, depths=[1, 1], num_heads=[1, 2])
    vision = repositories.write_swin_v2(root / "swin", swin, mean=[0.1, 0.2, 0.3], std=[0.5, 0.6, 0.7])
    text = repositories.write_small_distilbert(root / "bert")
    settings = {"vision": vision, "text": text, "projection": "lora", "image_size": 32}
    return saved_with_random_training(root / "model", "l3seg-tiny", settings)


@pytest.fixture(scope="module")
def vilmedsam(tmp_path_factory):
    """Its 20 × 20 tokens are more than one block of queries, as at full size."""
    settings = {"sam": FIXTURES / "meta_sam.pth", "image_size": 80, "remat": True}
    return saved_with_random_training(tmp_path_factory.mktemp("vilmedsam"), "vilmedsam-tiny", settings)


@pytest.fixture(autouse=True)
def scan(phantoms, tmp_path, monkeypatch):
    """Each test runs in a folder of its own, with the manual's `scan.png`."""
    monkeypatch.chdir(tmp_path)
    image = Image.open(phantoms / "images/test_000.png").convert("RGB").resize((32, 32))
    image = Image.fromarray((np.asarray(image) * [1, 0.7, 0.4]).astype(np.uint8))
    image.save("scan.png")
    return image


def test_a_trained_run_goes_to_pytorch_and_back(medseg, trained_run, scan):
    medseg("export", trained_run, "--to", "pytorch", "--out", "exported")
    segmenter, scan = medseg_jax.load(trained_run), scan.resize((64, 64))
    preprocessing = json.loads(Path("exported/export.json").read_text())["preprocessing"]
    pixels = np.float32((np.asarray(scan) / 255 - preprocessing["mean"]) / preprocessing["std"])
    ids = torch.tensor([segmenter.model.prompts.tokenizer(PROMPT)])
    logits = load_exported("exported")(torch.tensor(pixels).permute(2, 0, 1)[None], ids, ids >= 0)

    medseg("convert", "exported", "--out", "back")
    back, original = (vars(read_saved_model(each)) | {"folder": None} for each in ("back", trained_run))
    np.testing.assert_equal(back, original)
    message = medseg("export", trained_run, "--to", "pytorch", "--merge-lora", "--out", "merged", fails=True)
    assert "L³ layers" in message and not Path("merged").exists()
    assert_parity(logits[0].detach(), segmenter.logits(scan, PROMPT))


def test_l3seg_with_lora_merged_in_pytorch_and_back(medseg, l3seg, scan):
    medseg("export", l3seg, "--to", "pytorch", "--merge-lora", "--out", "exported")
    assert not any("lora" in name for name in read_tensors("exported/model.safetensors"))
    expected = medseg_jax.load(l3seg).logits(scan, PROMPT)
    medseg("convert", "exported", "--out", "back")
    assert_parity(logits_by_the_manual("L³Seg in PyTorch"), expected)
    assert_parity(medseg_jax.load(Path("back").rename("moved")).logits(scan, PROMPT), expected)


def test_changes_made_in_pytorch_come_back_exactly(medseg, l3seg):
    medseg("export", l3seg, "--to", "pytorch", "--out", "exported")
    tuned = repositories.randomise(load_exported("exported")).state_dict()
    torch.save(tuned, "exported/tuned.pt")
    assert "decoder/up_0" in medseg("convert", "exported/tuned.pt", "--out", "back", "--verify")
    shutil.rmtree("exported")
    Path("back").rename("moved")
    medseg("export", "moved", "--to", "pytorch", "--out", "again")
    torch.testing.assert_close(load_exported("again").state_dict(), tuned, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--merge-lora"], marks=pytest.mark.slow)], ids=["adapted", "merged"]
)
def test_vilmedsam_in_pytorch_and_back(medseg, vilmedsam, scan, options):
    (scan := scan.resize((80, 53))).save("scan.png")
    Path("maps").mkdir()
    (attribution := scan.convert("L")).save("maps/scan.png")

    def logits(folder):
        predictor = medseg_jax.load(folder).predictor
        request = predictor.request(scan, [""], attribution=attribution)
        return predictor.restore(*next(predictor.stream([request], 1)))[0]

    medseg("export", vilmedsam, "--to", "pytorch", "--out", "exported", *options)
    medseg("convert", "exported", "--out", "back")
    expected = logits(vilmedsam)
    assert_parity(logits_by_the_manual("Simple-ViLMedSAM in PyTorch"), expected)
    if options:
        assert_parity(logits("back"), expected)
    else:
        np.testing.assert_equal(read_saved_model("back").variables, read_saved_model(vilmedsam).variables)


@pytest.mark.slow
def test_the_authors_format_needs_their_preprocessing(medseg, vilmedsam, l3seg):
    for model in (vilmedsam, l3seg):
        assert "wrong colours" in medseg("export", model, "--to", "authors", "--out", "theirs", fails=True)

    sam = FIXTURES / "meta_sam.pth"
    saved_with_random_training(
        "ours", "vilmedsam-tiny", {"sam": sam, "image_size": 32, "preprocessing": "authors"}
    )
    medseg("export", "ours", "--to", "authors", "--out", "theirs")
    assert "logits" in medseg("convert", "theirs", f"--set=model.sam={sam}", "--out", "back", "--verify")
    ours = read_saved_model("ours").variables
    del ours["params"]["clip"]
    np.testing.assert_equal(read_saved_model("back").variables, ours)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["trained_run", "vilmedsam"])
def test_stablehlo_takes_any_batch_in_a_process_with_only_jax(medseg, request, model):
    run, rng = request.getfixturevalue(model), np.random.default_rng(0)
    medseg("export", run, "--to", "stablehlo", "--out", "served", *["--tokens=12"] * (model == "trained_run"))
    draws = {
        "images": lambda shape: rng.standard_normal(shape, np.float32),
        "maps": lambda shape: 255 * rng.random(shape, np.float32),
        "ids": lambda shape: rng.integers(100, size=shape, dtype=np.int32),
        "mask": lambda shape: np.arange(shape[1]) < np.array([[12], [3], [7]]),
    }
    stated = json.loads(Path("served/export.json").read_text())["inputs"]
    inputs = [draws[name]((3, *each["shape"][1:])) for name, each in stated.items()]
    np.savez("inputs.npz", *inputs)
    subprocess.run([sys.executable, "-c", ONLY_JAX, manual_code("StableHLO")], check=True)

    architecture, variables, _ = load_whole_model(read_saved_model(run), {})
    expected = jax.jit(architecture.module.apply)(variables, *inputs)
    one, three = np.load("logits.npz").values()
    assert_parity(one, expected[:1])
    assert_parity(three, expected)


def test_converted_encoders_stand_in_for_their_sources(medseg, l3seg):
    for name in ("swin", "bert"):
        medseg("convert", l3seg.parent / name, "--out", name)
    converted = {"model.vision": "swin", "model.text": "bert"}
    original = medseg_jax.load(l3seg).model
    hashes = medseg_jax.load(l3seg, converted).model.provenance().base_hashes()
    assert hashes["vision"] == original.provenance().base_hashes()["vision"]

    fresh = build_model(
        load_recipe("l3seg-tiny", converted | {"model.projection": "lora", "model.image_size": 32})
    )
    assert fresh.normalisation == original.normalisation
    assert fresh.prompts.tokenizer(PROMPT) == original.prompts.tokenizer(PROMPT)


def test_another_base_is_refused_by_name(medseg, l3seg):
    export = ["export", l3seg, "--to", "pytorch", "--out", "exported", "--set"]
    repositories.write_small_distilbert(Path("other"), seed=1)
    message = medseg(*export, "model.text=other", fails=True)
    assert message.startswith("other does not have the weights") and str(l3seg.parent / "bert") in message

    shutil.copy(l3seg.parent / "bert/pytorch_model.bin", "bare.bin")
    medseg("convert", "bare.bin", "--set", "n_heads=2", "--out", "misread")
    assert "misread has heads 2" in medseg(*export, "model.text=misread", fails=True)
    assert "model.rank cannot be set" in medseg(*export, "model.rank=2", fails=True)
    assert "--tokens has an effect only" in medseg(*export[:-1], "--tokens=12", fails=True)
    assert not Path("exported").exists()


def test_local_bases_are_found_though_nothing_names_their_paths(medseg, l3seg, tmp_path, monkeypatch):
    medseg("export", shutil.copytree(l3seg, "copy"), "--to", "pytorch", "--out", "exported")
    medseg("convert", "exported", "--out", "back")
    assert not files_naming(tmp_path.parent, "copy", "exported", "back")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(medseg_jax.UserError, match=r"trainer's disk.*`model.vision=FOLDER`"):
        medseg_jax.load("copy")
    medseg_jax.load("copy", {"model.vision": l3seg.parent / "swin", "model.text": l3seg.parent / "bert"})


def test_a_model_trained_without_the_adapter_beside_its_base_loads(l3seg):
    text = Path(shutil.copytree(l3seg.parent / "bert", "bert"))
    (text / "adapter_config.json").write_text("{}")
    saved = read_saved_model(l3seg)
    assert not SLOTS["text"].load(str(text), saved).repository.adapted


def test_a_program_names_no_folder_of_the_exporters(tmp_path):
    module = types.SimpleNamespace(apply=lambda variables, x: nn.relu(x * variables["scale"]))
    inputs = {"images": jax.ShapeDtypeStruct((1, 2), np.float32)}
    write_stablehlo(tmp_path, types.SimpleNamespace(module=module), {"scale": np.float32(2)}, inputs)
    assert not files_naming(Path(__file__).parents[3], tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_an_edited_or_cut_tokenizer_is_refused(medseg, l3seg, version, monkeypatch):
    model, exported = Path(shutil.copytree(l3seg, "model")), Path("exported")
    medseg("export", model, "--to", "pytorch", "--out", exported)
    if version == 1:
        as_first_version(model / "model.json")
        as_first_version(exported / "export.json")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "transformers", None)  # It takes seconds to import.
            medseg_jax.load(model)
        medseg("convert", exported, "--out", "old")
        assert read_saved_model("old").recipe.data.window == "bit_depth"
    text = (model / "tokenizer.json").read_text()
    swapped = text.replace('"dark"', '"?"').replace('"bright"', '"dark"').replace('"?"', '"bright"')
    for edited in (swapped, text.replace('"lowercase":true', '"lowercase":false'), text[:99]):
        for folder in (model, exported):
            (folder / "tokenizer.json").write_text(edited)
        with pytest.raises(medseg_jax.UserError, match=r"model/tokenizer\.json is"):
            medseg_jax.load(model)
        assert "tokenizer.json is" in medseg("export", model, "--to", "pytorch", "--out", "new", fails=True)
        assert "tokenizer.json is" in medseg("convert", exported, "--out", "new", fails=True)


def test_a_tokenizer_that_does_not_fit_a_new_models_encoder_is_refused(l3seg):
    text = Path(shutil.copytree(l3seg.parent / "bert", "bert"))
    (text / "vocab.txt").write_text("\n".join([*repositories.WORDS, "one", "more"]))
    with pytest.raises(ConversionError, match="not the encoder's"):
        PromptTokenizer.of(SLOTS["text"].load(str(text), None), None, len(repositories.WORDS), 512)


def test_a_damaged_export_is_refused(medseg, l3seg):
    medseg("export", l3seg, "--to", "pytorch", "--out", "exported")
    for _ in damaged_descriptions(Path("exported/export.json")):
        with pytest.raises(ConversionError, match=r"export\.json"):
            load_exported("exported")

    weights = Path("exported/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32("nan").tobytes())
    assert "checksum differs" in medseg("convert", "exported", "--out", "back", fails=True)
    as_first_version(Path("exported/export.json"))
    assert "finite" in medseg("convert", "exported", "--out", "back", fails=True)
    with pytest.raises(ConversionError, match="not finite"):
        load_exported("exported")


def test_a_key_of_training_is_refused_for_the_authors_checkpoint():
    with pytest.raises(medseg_jax.UserError, match="epochs has no effect"):
        from_authors_checkpoint(Path("best_model.pth"), {"train.epochs": 3})


def test_an_export_replaces_no_file_that_appears_meanwhile(tmp_path):
    (out := tmp_path / "out").mkdir()
    with pytest.raises(medseg_jax.UserError, match="not empty"), new_folder(out) as folder:
        (folder / "export.json").write_text("ours")
        (out / "export.json").write_text("theirs")
    assert (out / "export.json").read_text() == "theirs"
