import dataclasses
import json

import jax
import numpy as np
import pytest
import torch
import transformers

from conversion import ClipInputs, ConversionError, clip_inputs, load_pretrained
from conversion.pretrained import build_module
from conversion.sources import fetch
from conversion.twins.encoders import bert_config, clip_config
from tests.support import relative_error
from tests.vilmedsam_jax import tiny


@pytest.mark.parametrize(
    ("activation", "end_token"),
    [("quick_gelu", 29), ("quick_gelu", 2), ("gelu", 28)],
    ids=["usual", "early", "other"],
)
@torch.no_grad()
def test_both_towers_match_transformers(tmp_path, activation, end_token):
    torch.manual_seed(0)
    config = clip_config(dataclasses.replace(tiny.CLIP, activation=activation, end_token=end_token))
    reference = transformers.CLIPModel(config).eval()
    for parameter in reference.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path)

    images, ids = tiny.normal(2, 32, 32, 3), np.array([[27, 5, 28, 29, 29], [27, 11, 29, 28, 0]])
    module, variables = load_pretrained(tmp_path)
    image_embeddings, text_embeddings = jax.jit(module.apply)(variables, images, ids)
    expected = reference.get_image_features(torch.tensor(images).permute(0, 3, 1, 2)).pooler_output
    assert relative_error(image_embeddings, expected) < 1e-5
    assert (
        relative_error(text_embeddings, reference.get_text_features(torch.tensor(ids)).pooler_output) < 1e-5
    )


def test_settings_that_a_file_leaves_out_are_the_defaults_of_transformers(tmp_path):
    transformers.CLIPConfig().save_pretrained(tmp_path)
    spelt_out = build_module(fetch(tmp_path)).config
    (tmp_path / "config.json").write_text('{"model_type": "clip", "vision_config": {}, "text_config": {}}')
    assert build_module(fetch(tmp_path)).config == dataclasses.replace(spelt_out, end_token=None)
    assert spelt_out.end_token == spelt_out.text.vocabulary - 1


def test_inputs_are_described_without_weights(tmp_path):
    clip_config(tiny.CLIP).save_pretrained(tmp_path)
    assert clip_inputs(fetch(tmp_path)).mean == tuple(transformers.image_utils.OPENAI_CLIP_MEAN)
    assert clip_inputs(fetch(tmp_path)).deviation == tuple(transformers.image_utils.OPENAI_CLIP_STD)
    stated = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    assert clip_inputs(fetch(tmp_path)) == ClipInputs(32, (0.1, 0.2, 0.3), (0.4, 0.5, 0.6), 8)


def test_another_kind_of_model_is_not_taken_for_a_clip(tmp_path):
    bert_config(tiny.CLIP.text).save_pretrained(tmp_path)
    with pytest.raises(ConversionError, match="distilbert model, not a CLIP"):
        clip_inputs(fetch(tmp_path))
