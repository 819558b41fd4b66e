"""Each encoder, loaded from files that `transformers` wrote, against `transformers` itself."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
import transformers

from conversion import load_pretrained
from conversion.families import FAMILIES
from l3seg_jax import SwinConfig
from medseg_nn import BertConfig
from tests import repositories
from tests.conversion.adapters import add_adapters
from tests.support import relative_error, shared

TOLERANCE = 1e-4


def swin_error(source, reference, size):
    module, variables = add_adapters(*load_pretrained(source), reference)
    images = np.random.default_rng(0).normal(size=(2, *size, 3)).astype(np.float32)
    actual = jax.jit(module.apply)(variables, images)
    with torch.no_grad():
        embedded = reference.embeddings(torch.tensor(images).permute(0, 3, 1, 2))
        encoded = reference.encoder(
            *embedded, output_hidden_states=True, output_hidden_states_before_downsampling=True
        )
        final = reference.layernorm(encoded.last_hidden_state).reshape(actual.final.shape)
    stages = [stage.permute(0, 2, 3, 1) for stage in encoded.reshaped_hidden_states[1:]]
    error = max(
        relative_error(*pair) for pair in zip([*actual.stages, actual.final], [*stages, final], strict=True)
    )
    print(f"relative error {error:.1e}")
    return error


def text_error(source, reference):
    module, variables = load_pretrained(source)
    ids = np.random.default_rng(0).integers(module.config.position_offset, module.config.vocabulary, (3, 20))
    mask = np.arange(20) < np.array([[20], [7], [2]])
    with torch.no_grad():
        expected = reference(torch.tensor(ids), attention_mask=torch.tensor(mask)).last_hidden_state
    error = relative_error(jax.jit(module.apply)(variables, ids, mask)[mask], expected[mask])
    print(f"relative error {error:.1e}")
    return error


@pytest.mark.parametrize(
    ("version", "size", "settings"),
    [
        (2, (224, 224), {}),
        (2, (256, 256), {}),
        (2, (150, 203), {}),
        (2, (96, 96), {"image_size": 192, "window_size": 16, "pretrained_window_sizes": [12, 12, 12, 6]}),
        (1, (224, 224), {}),
        (1, (230, 290), {"qkv_bias": False}),
    ],
)
def test_swin(tmp_path, version, size, settings):
    model = repositories.swin(version, **repositories.SMALL_SWIN, **settings)
    model.save_pretrained(tmp_path)
    assert swin_error(tmp_path, model.base_model, size) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("size", [(224, 224), (256, 256), (200, 300)])
def test_swin_v2_tiny_at_full_size(tmp_path, size):
    model = repositories.swin(2)
    repositories.write_swin_v2(tmp_path, model)
    assert load_pretrained(tmp_path)[0].config == SwinConfig()
    assert swin_error(tmp_path, model.base_model, size) < TOLERANCE


def test_swin_v1_takes_inputs_smaller_than_its_window(tmp_path):
    repositories.swin(1, **repositories.SMALL_SWIN).save_pretrained(tmp_path)
    module, variables = load_pretrained(tmp_path)
    features = jax.eval_shape(module.apply, variables, np.zeros((1, 64, 96, 3), np.float32))
    assert features.final.shape == (1, 2, 3, 96)


def test_distilbert(tmp_path):
    model = repositories.small_distilbert()
    assert text_error(repositories.save_as_pickle(model, tmp_path, legacy=True), model.base_model) < TOLERANCE


def test_bert_with_old_norm_names_and_pretraining_heads(tmp_path):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=40
    )
    model = repositories.randomise(transformers.BertForPreTraining(config))
    config.save_pretrained(tmp_path)
    old_names = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): tensor
        for name, tensor in model.state_dict().items()
    }
    torch.save(old_names, tmp_path / "pytorch_model.bin")
    assert text_error(tmp_path, model.bert) < TOLERANCE


@pytest.mark.parametrize("model_type", ["roberta", "xlm-roberta"])
def test_roberta_reads_as_many_tokens_as_it_has_usable_positions(tmp_path, model_type):
    model = repositories.small_roberta(model_type)
    model.save_pretrained(tmp_path)
    assert load_pretrained(tmp_path)[0].config.max_length == 20
    assert text_error(tmp_path, model.base_model) < TOLERANCE


def test_robertas_positions_do_not_depend_on_the_ids(tmp_path):
    repositories.small_roberta().save_pretrained(tmp_path)
    module, variables = load_pretrained(tmp_path)
    ids, apply = np.array([[7, 9, 4, 5]]), jax.jit(module.apply)
    gathered = {"words": {"embedding": np.resize(variables["params"]["words"]["embedding"][ids], (50, 24))}}
    made_up = apply({"params": variables["params"] | gathered}, np.arange(4)[None])
    np.testing.assert_array_equal(made_up, apply(variables, ids))


def test_the_default_text_configuration_is_clinicalberts():
    published = transformers.AutoConfig.from_pretrained(shared("golden/clinicalbert")).to_dict()
    assert dataclasses.asdict(FAMILIES["distilbert"].build(published).config) == dataclasses.asdict(
        BertConfig()
    )


@pytest.mark.real_weights
def test_real_swin_v1():
    name = "microsoft/swin-tiny-patch4-window7-224"
    assert swin_error(name, transformers.AutoModel.from_pretrained(name), (224, 224)) < TOLERANCE


@pytest.mark.real_weights
@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-uncased", "google-bert/bert-base-uncased", "FacebookAI/roberta-base"]
)
def test_real_text_encoders(name):
    assert text_error(name, transformers.AutoModel.from_pretrained(name)) < TOLERANCE
