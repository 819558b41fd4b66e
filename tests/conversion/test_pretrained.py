"""Loading is strict, and each failure names its cause."""

import json

import huggingface_hub
import jax
import numpy as np
import pytest
import torch

from conversion import ConversionError, UnknownModelError, load_pretrained, model_types
from conversion.pretrained import build_module
from conversion.sources import VOCABULARIES, fetch
from l3seg_jax import PlainVitConfig, SwinConfig
from medseg_nn import BertConfig
from tests import repositories

WEIGHT = "distilbert.transformer.layer.1.ffn.lin1.weight"


@pytest.fixture
def folder(tmp_path):
    return repositories.write_small_distilbert(tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop(WEIGHT), r"1 missing tensor \(transformer.layer.1.ffn.lin1.weight\)"),
        (lambda state: state.update(surplus=torch.ones(1)), r"1 unexpected tensor \(surplus\)"),
        (lambda state: state.update({WEIGHT: state[WEIGHT].T}), r"is \(24, 40\), not \(40, 24\)"),
    ],
)
def test_tensors_must_match_the_architecture(folder, change, message):
    state = torch.load(folder / "pytorch_model.bin")
    change(state)
    torch.save(state, folder / "pytorch_model.bin")
    with pytest.raises(ConversionError, match=message):
        load_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "gpt2"}, "gpt2"), ({"activation": "relu"}, "sets activation to 'relu'")],
)
def test_an_unsupported_architecture_is_refused(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ConversionError, match=message):
        load_pretrained(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>403</title>", "a web page"),
    ],
)
def test_failed_downloads_are_recognised(folder, content, message):
    (folder / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(ConversionError, match=message):
        load_pretrained(folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_sixteen_bit_safetensors_equal_the_pickle(tmp_path, dtype):
    model = repositories.small_distilbert().to(dtype)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="10KB")
    assert (tmp_path / "sharded" / "model.safetensors.index.json").exists()
    expected = load_pretrained(repositories.save_as_pickle(model.float(), tmp_path / "pickled"))[1]
    jax.tree.map(np.testing.assert_array_equal, load_pretrained(tmp_path / "sharded")[1], expected)


def test_a_model_that_was_cached_without_its_tokenizer_gets_it_once(folder, monkeypatch):
    requests, answers = [], iter([ConnectionError("No route to the hub."), None])

    def snapshot_download(name, **_):
        requests.append(name)
        if failure := next(answers):
            raise failure
        (folder / "vocab.txt").touch()
        return str(folder)

    for name in VOCABULARIES:
        (folder / name).unlink(missing_ok=True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, file, **__: str(folder / file))
    has_it = [(fetch("some-lab/some-model").folder / "vocab.txt").exists() for _ in range(3)]
    assert has_it == [False, True, True] and len(requests) == 2


@pytest.fixture
def downloads(folder, tmp_path, monkeypatch):
    """Publishes `folder` on an imitation of the hub, and gives the folder that files arrive in."""
    target = tmp_path / "snapshot"

    def snapshot_download(name, revision, allow_patterns):
        target.mkdir(exist_ok=True)
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            (target / file.name).write_bytes(file.read_bytes())
        return str(target)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return target


def test_a_hub_model_published_only_as_a_pickle_is_fetched(downloads):
    assert load_pretrained("some-lab/some-model")[0].config.width == 24


def test_an_architecture_is_known_without_its_weights(downloads):
    assert build_module(fetch("some-lab/some-model", weights=False)).config.width == 24
    assert not (downloads / "pytorch_model.bin").exists()


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"model_type": "resnet"}, UnknownModelError, "'resnet'. These load: bert"),
        ({"architecture": "resnet50", "pretrained_cfg": {}}, UnknownModelError, "resnet50"),
        ({"model_type": "dinov2", "use_swiglu_ffn": True}, ConversionError, "use_swiglu_ffn"),
    ],
)
@pytest.mark.parametrize("weights", [True, False])
def test_a_refusal_comes_before_any_weights(folder, downloads, config, error, message, weights):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(error, match=message):
        build_module(fetch("some-lab/some-model", weights=weights))
    assert not (downloads / "pytorch_model.bin").exists()


def test_model_types_are_listed_by_the_class_of_their_config():
    assert model_types(BertConfig) == ["bert", "distilbert", "roberta", "xlm-roberta"]
    assert model_types(SwinConfig, PlainVitConfig) == [
        "dinov2",
        "dinov2_with_registers",
        "swin",
        "swinv2",
        "vit",
    ]
