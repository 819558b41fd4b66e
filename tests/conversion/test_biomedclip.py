import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest

from conversion import ClipInputs, ConversionError, clip_inputs, load_pretrained, read_tensors
from conversion.families import biomedclip
from conversion.pretrained import build_module
from conversion.sources import fetch
from medseg_nn import BertConfig
from tests.conversion.support import FIXTURES, assert_parity
from vilmedsam_jax import ClipConfig, VitConfig

FOLDER = FIXTURES / "biomedclip"


@pytest.fixture(autouse=True)
def small_towers(monkeypatch):
    """The sizes behind the names that `make_biomedclip.py` gives its towers."""
    vision = VitConfig(patch=8, width=24, depth=3, heads=3, mlp_width=96)
    text = BertConfig(vocabulary=50, width=32, depth=2, heads=2, mlp_width=48, max_length=16, token_types=2)
    monkeypatch.setitem(biomedclip.VISION_TOWERS, "vit_small_fixture", vision)
    monkeypatch.setitem(biomedclip.TEXT_TOWERS, "bert_small_fixture", text)


def describe(folder, embed_dim=16, vision=(), text=()):
    config = json.loads((FOLDER / "open_clip_config.json").read_text())
    config["model_cfg"]["embed_dim"] = embed_dim
    config["model_cfg"]["vision_cfg"].update(vision)
    config["model_cfg"]["text_cfg"].update(text)
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return fetch(folder)


def test_both_towers_match_open_clip():
    (module, variables), case = load_pretrained(FOLDER), read_tensors(FOLDER / "case.safetensors")
    images, ids = case["images"].transpose(0, 2, 3, 1), case["ids"]
    image_embeddings, text_embeddings = jax.jit(module.apply)(variables, images, ids, ids != 0)
    assert_parity(image_embeddings, case["image_embeddings"], 1e-5)
    assert_parity(text_embeddings, case["text_embeddings"], 1e-5)


def test_the_weights_alone_convert_and_verify(medseg, tmp_path):
    pytest.importorskip("torch")
    file = shutil.copy(FOLDER / "open_clip_pytorch_model.bin", tmp_path / "biomedclip.pt")
    table = medseg("convert", file, "--out", tmp_path / "out", "--verify")
    print(table)
    assert "vision/block_2" in table and "text/bert/block_1" in table and "text/projection" in table
    np.testing.assert_equal(load_pretrained(tmp_path / "out"), load_pretrained(FOLDER))
    assert clip_inputs(fetch(tmp_path / "out")).context_length == 256


def test_a_converted_folder_keeps_the_description(medseg, tmp_path):
    medseg("convert", FOLDER, "--out", tmp_path)
    assert clip_inputs(fetch(tmp_path)) == clip_inputs(fetch(FOLDER))


def test_the_table_writes_back_the_files_tensors():
    stored = read_tensors(FOLDER / "open_clip_pytorch_model.bin")
    del stored["logit_scale"], stored["text.transformer.embeddings.position_ids"]
    np.testing.assert_equal(
        biomedclip.BIOMEDCLIP.names.to_torch(load_pretrained(FOLDER)[1]["params"]), stored
    )


def test_the_published_description_is_the_default_configuration(tmp_path):
    vision = {"timm_model_name": "vit_base_patch16_224", "image_size": 224}
    text = {"hf_model_name": "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract"}
    assert build_module(describe(tmp_path, 512, vision, text)).config == ClipConfig()


def test_inputs_come_from_the_description():
    assert clip_inputs(fetch(FOLDER)) == ClipInputs(32, (0.4, 0.5, 0.6), (0.1, 0.2, 0.3), 12)


@pytest.mark.parametrize("vision", [{"timm_model_name": "convnext_base"}, {"timm_pool": "avg"}])
def test_other_architectures_are_refused(tmp_path, vision):
    with pytest.raises(ConversionError, match=rf"open_clip_config\.json .*'{next(iter(vision.values()))}'"):
        build_module(describe(tmp_path, vision=vision))


def test_it_loads_from_a_hub_repository_that_has_no_config_json(tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        for pattern in allow_patterns:
            for file in FOLDER.glob(pattern):
                shutil.copy(file, tmp_path)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    np.testing.assert_equal(load_pretrained("someone/biomedclip")[1], load_pretrained(FOLDER)[1])
