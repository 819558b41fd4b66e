"""Recipes on pretrained encoders."""

import json
import subprocess
import sys

import huggingface_hub
import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import medseg_jax
from conversion.tokenizer_files import read_tokenizer
from conversion.twins.l3seg import L3SegTwin
from medseg_jax.models.bases import digest_parameters
from tests import repositories
from tests.support import relative_error, shared

# A None in sys.modules makes `import torch` fail and `find_spec` report it absent.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from medseg_jax.cli import main; main()"


@pytest.mark.slow
def test_a_run_on_local_encoders(medseg, phantoms, tmp_path):
    swin = repositories.swin(2, image_size=64, window_size=4, embed_dim=8, depths=[1, 1], num_heads=[1, 2])
    vision = repositories.write_swin_v2(tmp_path / "swin", swin, mean=[0.1, 0.2, 0.3], std=[0.5, 0.6, 0.7])
    text, run = repositories.write_small_distilbert(tmp_path / "bert"), tmp_path / "run"
    settings = [f"--set=model.vision={vision}", f"--set=model.text={text}", "--set=train.max_steps=2"]
    medseg("train", "l3seg-tiny", "--data", phantoms, "--out", run, *settings)

    moved, path = text.rename(tmp_path / "moved"), phantoms / "images/test_000.png"
    with pytest.raises(medseg_jax.UserError, match=r"`model.text="):
        medseg_jax.load(run)
    with pytest.raises(medseg_jax.UserError, match="does not have the weights"):
        medseg_jax.load(run, {"model.text": repositories.write_small_distilbert(tmp_path / "other", seed=1)})
    segmenter = medseg_jax.load(run, {"model.text": moved})

    # From the file and the prompt to the logits, in PyTorch.
    model, image = segmenter.model, Image.open(path).convert("RGB").resize((64, 64), Image.Resampling.BICUBIC)
    twin = L3SegTwin.from_flax(model.module.config, jax.device_get(segmenter.variables))
    pixels = (torch.tensor(np.array(image)) / 255 - torch.tensor([0.1, 0.2, 0.3])) / torch.tensor(
        [0.5, 0.6, 0.7]
    )
    tokens = transformers.AutoTokenizer.from_pretrained(moved)("The dark lesions", return_tensors="pt")
    logits = twin(pixels.permute(2, 0, 1)[None], tokens.input_ids, tokens.attention_mask.bool()).detach()
    expected = torch.nn.functional.interpolate(logits[None], 128, mode="bilinear")[0, 0]
    assert relative_error(segmenter.logits(path, "The dark lesions"), expected) < 1e-4


def test_a_model_that_cannot_be_downloaded_is_named_with_the_remedy(medseg, phantoms, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("No route to the hub.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    message = medseg("train", "l3seg", "--data", phantoms, "--out", tmp_path / "run", fails=True)
    assert "microsoft/swinv2-tiny-patch4-window8-256" in message and "--set model.vision=FOLDER" in message
    assert not (tmp_path / "run").exists()


def test_the_hash_that_saved_models_record_does_not_drift():
    params = {"b": {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3)}, "a": np.ones(1, np.float32)}
    assert digest_parameters(params)[:16] == "b12515da68f3884b"


def test_clinicalberts_tokenizer():
    tokenizer = read_tokenizer(shared("golden/clinicalbert"))
    assert tokenizer.encode("polyp").ids == [101, 16304, 10157, 10410, 102]
    assert len(tokenizer.encode("polyp " * 300).ids) == 902


@pytest.mark.slow
def test_the_default_recipe_runs_without_pytorch(phantoms, tmp_path):
    text = repositories.write_clinicalbert(tmp_path / "bert", shared("golden/clinicalbert"))
    vision = repositories.write_swin_v2(tmp_path / "swin", repositories.swin(2, num_labels=1000))
    settings = [f"model.vision={vision}", f"model.text={text}", "train.max_steps=2", "train.batch_size=2"]
    for command in (
        ["train", "l3seg", "--data", phantoms, "--out", tmp_path / "run", *(f"--set={s}" for s in settings)],
        [
            "predict",
            tmp_path / "run",
            phantoms / "images/test_000.png",
            "--text",
            "a cyst",
            "--out",
            tmp_path / "out",
        ],
    ):
        subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *command], check=True)
    assert Image.open(tmp_path / "out/test_000.png").size == (128, 128)
    assert json.loads((tmp_path / "run/model/model.json").read_text("utf-8"))["model"]["bases"].keys() == {
        "vision",
        "text",
    }
