import json

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from conversion import ConversionError, load_pretrained, read_tensors
from conversion.families.sam import SAM
from conversion.sources import fetch
from conversion.twins.encoders import sam_config
from tests.support import relative_error
from tests.vilmedsam_jax import tiny
from vilmedsam_jax import SAM_VIT_B


@pytest.fixture
def folder(tmp_path):
    """A whole SAM, with its prompt encoder and mask decoder, as `transformers` saves it."""
    torch.manual_seed(0)
    config = transformers.SamConfig(
        vision_config=sam_config(tiny.SAM).to_dict() | {"num_pos_feats": 16},
        prompt_encoder_config={"hidden_size": 32, "image_size": 32, "patch_size": 4},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 8, "iou_head_hidden_dim": 8},
    )
    model = transformers.SamModel(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    return tmp_path


def error_against_transformers(folder, config):
    module, variables = load_pretrained(folder)
    assert module.config == config
    images = tiny.normal(1, config.image_size, config.image_size, 3)
    reference = transformers.SamModel.from_pretrained(folder).eval()
    with torch.no_grad():
        expected = reference.get_image_embeddings(torch.tensor(images).permute(0, 3, 1, 2))
    return relative_error(jax.jit(module.apply)(variables, images), expected.permute(0, 2, 3, 1))


def test_a_small_sam_matches_transformers(folder):
    assert error_against_transformers(folder, tiny.SAM) < 1e-5


@pytest.mark.real_weights
def test_vit_b_matches_transformers():
    assert error_against_transformers(fetch("facebook/sam-vit-base").folder, SAM_VIT_B) < 1e-4


def test_the_table_writes_back_the_encoders_tensors(folder):
    stored = read_tensors(folder / "model.safetensors")
    encoder = {name: tensor for name, tensor in stored.items() if name.startswith("vision_encoder.")}
    assert len(encoder) < len(stored)
    np.testing.assert_equal(SAM.names.to_torch(load_pretrained(folder)[1]["params"]), encoder)


def test_a_joint_projection_of_the_wrong_size_is_refused(folder):
    tensors, name = read_tensors(folder / "model.safetensors"), "vision_encoder.layers.0.attn.qkv.weight"
    save_file(tensors | {name: tensors[name][:32]}, folder / "model.safetensors")
    with pytest.raises(ConversionError, match=r"qkv.weight is \(32, 16\), not \(48, 16\)"):
        load_pretrained(folder)


def test_an_unsupported_nested_setting_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "relu"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConversionError, match=r"vision_config\.hidden_act to 'relu'"):
        load_pretrained(folder)
