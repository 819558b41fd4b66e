"""Checkpoints as training scripts leave them: wrapped, inside larger models, and with adapters."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from conversion import ConversionError, load_pretrained, read_tensors
from conversion.checkpoint import open_checkpoint
from conversion.sources import fetch
from tests import repositories
from tests.conversion.support import FIXTURES

LAYER = "distilbert.transformer.layer.{}.attention.q_lin"
WORDS = "distilbert.embeddings.word_embeddings"
SWIN = {"image_size": 32, "window_size": 2, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2]}


@pytest.fixture(scope="module")
def model():
    return repositories.small_distilbert()


@pytest.fixture
def folder(model, tmp_path):
    return repositories.save_as_pickle(model, tmp_path / "model")


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def opened(folder, content=None, **options):
    if content is not None:
        torch.save(content, folder / "pytorch_model.bin")
    return open_checkpoint(fetch(folder), **options)


def assert_holds(checkpoint, state):
    """To rounding, since a merge multiplies."""
    expected = checkpoint.names.respelt(state, "")
    for name, tensor in checkpoint.names.to_torch(checkpoint.params()).items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("key", ["state_dict", "net"])
def test_wrappers_come_off_any_part_under_any_key(model, folder, key):
    state = model.state_dict()
    wrapped = {f"module.{n}".replace(".layer.1.", ".layer.1._orig_mod."): t for n, t in state.items()}
    assert_holds(opened(folder, {key: wrapped, "optimizer": [torch.ones(2)], "best": np.float64(1)}), state)


def test_a_larger_model_lists_its_encoders_and_a_prefix_chooses(model, folder):
    sam = {name: torch.tensor(t) for name, t in read_tensors(FIXTURES / "meta_sam.pth").items()}
    sam = {name: tensor for name, tensor in sam.items() if name.startswith("image_encoder.")}
    state = under("module.", sam | under("text.", model.state_dict()) | {"head.weight": torch.ones(2)})
    config = {"model_type": "theirs", "text_config": model.config.to_dict()}
    (folder / "config.json").write_text(json.dumps(config))
    listed = r"--prefix.* state_dict.image_encoder \(sam\), state_dict.text \(distilbert\)\.$"
    for prefix in (None, "head", "state_dict"):
        with pytest.raises(ConversionError, match=listed):
            opened(folder, {"state_dict": state}, prefix=prefix)
    assert_holds(opened(folder, prefix="module.text."), model.state_dict())
    assert_holds(opened(folder, prefix="image_encoder"), sam)


@pytest.mark.parametrize("version", [1, 2])
def test_a_swin_backbone_ends_with_its_last_stages_norm(tmp_path, version):
    config = (transformers.SwinConfig if version == 1 else transformers.Swinv2Config)(
        **SWIN, out_features=["stage1", "stage2"]
    )
    backbone = repositories.randomise(transformers.AutoBackbone.from_config(config))
    state = backbone.state_dict()
    last = backbone.hidden_states_norms["stage2"] if version == 1 else torch.nn.LayerNorm(16)
    state = {name: tensor for name, tensor in state.items() if not name.startswith("swin.layernorm.")}
    checkpoint = opened(repositories.save_as_pickle(backbone, tmp_path))
    assert_holds(checkpoint, state | under("layernorm.", last.state_dict()))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def lora(layer, rank=2):
    return {f"{layer}.lora_A.weight": random(rank, 24), f"{layer}.lora_B.weight": random(24, rank).flip(0)}


def update(layer, rank=2):
    down, up = lora(layer, rank).values()
    return up @ down


def write_adapter(folder, tensors, **settings):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "use_dora": False} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(under("base_model.model.", tensors), folder / "adapter_model.safetensors")


def test_an_adapter_is_merged_with_all_that_it_trained(model, folder):
    first, second, state = LAYER.format(0), LAYER.format(1), model.state_dict()
    saved = {"distilbert.embeddings.LayerNorm.weight": random(24)}
    others = {f"{WORDS}.lora_embedding_A": random(2, 11), f"{WORDS}.lora_embedding_B": random(24, 2)}
    others |= {f"{first}.base_layer.bias": random(24), f"{first}.lora_B.bias": torch.ones(24)}
    patterns = {"rank_pattern": {"layer.1.attention.q_lin": 4}, "alpha_pattern": {r"1\..*_lin": 10}}
    tensors = lora(first) | lora(second, 4) | lora("vocab_transform") | saved | others
    write_adapter(folder, tensors, fan_in_fan_out=True, **patterns)
    changes = {
        f"{first}.weight": 3 * update(first),
        f"{second}.weight": 2.5 * update(second, 4),
        f"{WORDS}.weight": 3 * (random(24, 2) @ random(2, 11)).T,
    }
    expected = {name: tensor + changes.get(name, 0) for name, tensor in state.items()}
    assert_holds(opened(folder), expected | saved | {f"{first}.bias": random(24) + 3})


def test_dora_keeps_directions_and_sets_lengths(model, folder):
    layer, state, lengths = LAYER.format(0), model.state_dict(), random(24).abs()
    write_adapter(folder, {}, use_dora=True, use_rslora=True)
    (folder / "adapter_model.safetensors").unlink()
    torch.save(lora(layer) | {f"{layer}.lora_magnitude_vector": lengths}, folder / "adapter_model.bin")
    directions = torch.nn.functional.normalize(state[f"{layer}.weight"] + 6 / 2**0.5 * update(layer))
    assert_holds(opened(folder), state | {f"{layer}.weight": lengths[:, None] * directions})


def test_a_larger_models_adapter_is_merged_into_the_chosen_part(model, folder):
    layer, state = LAYER.format(0), model.state_dict()
    write_adapter(folder, lora(f"text.{layer}") | lora("vision.query"))
    checkpoint = opened(folder, {"model": under("text.", state)}, prefix="text")
    assert_holds(checkpoint, state | {f"{layer}.weight": state[f"{layer}.weight"] + 3 * update(layer)})


def test_a_wrapped_state_dict_needs_its_scale_and_one_adapter(model, folder):
    layer, norm, state = LAYER.format(0), "distilbert.embeddings.LayerNorm", model.state_dict()
    wrapped = {
        name.replace(layer, f"{layer}.base_layer").replace(norm, f"{norm}.original_module"): tensor
        for name, tensor in state.items()
    }
    saved = {f"{norm}.weight": random(24), f"{norm}.bias": -random(24)}
    wrapped |= {name.replace(norm, f"{norm}.modules_to_save.default"): t for name, t in saved.items()}
    wrapped |= {name.replace(".weight", ".default.weight"): t for name, t in lora(layer).items()}
    with pytest.raises(ConversionError, match="--set lora_alpha="):
        opened(folder, under("base_model.model.", wrapped)).params()
    merged = {f"{layer}.weight": state[f"{layer}.weight"] + 4 * update(layer)}
    assert_holds(opened(folder, settings={"lora_alpha": "8"}), state | saved | merged)
    with pytest.raises(ConversionError, match=r"several adapters \(default, other\)"):
        opened(folder, wrapped | {f"{layer}.lora_A.other.weight": random(2, 24)})


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({}, {"peft_type": "IA3"}, "only LoRA"),
        ({}, {"layer_replication": [[0, 2]]}, "sets layer_replication"),
        ({}, {"init_lora_weights": "pissa"}, "alters the base"),
        ({}, {"r": 4}, "does not fit"),
        ({f"{LAYER.format(1)}.lora_A.weight": random(2, 24)}, {}, "does not fit"),
        ({f"{LAYER.format(0)}.lora_B.weight": random(1, 2)}, {}, "does not fit"),
        ({f"{LAYER.format(0)}.lora_B.weight": random(24, 2) / 0}, {}, "NaN or infinite"),
        (lora(LAYER.format(7)), {}, r"unexpected tensor \(transformer.layer.7"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(folder, tensors, settings, cause):
    write_adapter(folder, lora(LAYER.format(0)) | tensors, **settings)
    with pytest.raises(ConversionError, match=cause):
        load_pretrained(folder)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("pytorch_model.bin", "without its base"),
        ("adapter_model.safetensors", "but no adapter_model"),
        ("adapter_config.json", "not their scale"),
    ],
)
def test_an_adapter_is_refused_without_any_of_its_files(folder, lost, cause):
    write_adapter(folder, lora(LAYER.format(0)))
    (folder / lost).unlink()
    with pytest.raises(ConversionError, match=cause):
        load_pretrained(folder)


def test_an_adapter_is_not_merged_into_a_second_file_beside_its_base(folder):
    write_adapter(folder, lora(LAYER.format(0)))
    with pytest.raises(ConversionError, match="may or may not be merged"):
        load_pretrained(shutil.copy(folder / "pytorch_model.bin", folder / "merged.pt"))
