"""`medseg convert` on encoders."""

import dataclasses
import functools
import json
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from conversion import ConversionError, load_pretrained, read_tensors
from conversion.checkpoint import open_checkpoint
from conversion.families import FAMILIES
from conversion.sources import fetch
from conversion.twins.encoders import bert_config, clip_config, sam_config
from tests import repositories
from tests.conversion.support import FIXTURES
from tests.vilmedsam_jax import tiny

SWIN = {"image_size": 32, "window_size": 4, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]}
CLIP_SETTINGS = {
    f"{tower}_config.{key}": value
    for tower, heads in (("vision", 3), ("text", 2))
    for key, value in (("num_attention_heads", heads), ("hidden_act", "quick_gelu"))
}
BERT = dataclasses.replace(tiny.CLIP.text, token_types=2, epsilon=1e-12)
# For each family: a model, what its shapes cannot tell, and its last layer.
MODELS = {
    "swin": (lambda: repositories.swin(1, **SWIN), {}, "final_norm"),
    "swinv2": (
        lambda: repositories.swin(2, **SWIN),
        {"image_size": 32, "window_size": 4, "pretrained_window_sizes": "0,0"},
        "final_norm",
    ),
    "bert": (
        lambda: transformers.BertForPreTraining(bert_config(BERT)),
        {"num_attention_heads": 2},
        "block_1",
    ),
    "distilbert": (repositories.small_distilbert, {"n_heads": 3}, "block_1"),
    "roberta": (repositories.small_roberta, {"num_attention_heads": 3}, "block_1"),
    **{
        kind: (functools.partial(repositories.small_vit, kind), {"num_attention_heads": 3}, "final_norm")
        for kind in repositories.SMALL_VITS
    },
    "clip": (
        lambda: transformers.CLIPModel(clip_config(dataclasses.replace(tiny.CLIP, end_token=29))),
        CLIP_SETTINGS,
        "text/projection",
    ),
    "sam": (lambda: transformers.SamVisionModel(sam_config(tiny.SAM)), {}, "neck_norm_2"),
}


@pytest.fixture
def distilbert(tmp_path):
    return repositories.write_small_distilbert(tmp_path / "source")


@pytest.mark.parametrize("family", MODELS)
def test_each_family_converts_verifies_and_goes_back_exactly(medseg, tmp_path, family):
    build, settings, last_layer = MODELS[family]
    torch.manual_seed(0)
    model, source = repositories.randomise(build()), tmp_path / "source"
    model.save_pretrained(source, max_shard_size="10KB")
    if family == "sam":
        transformers.SamConfig(vision_config=model.config.to_dict()).save_pretrained(source)
    table = medseg("convert", source, "--out", tmp_path / "out", "--verify")
    assert f"\n{last_layer} " in table and "layers agree" in table

    converted, names = load_pretrained(tmp_path / "out"), FAMILIES[family].names
    stored = names.respelt(read_tensors(source / "model.safetensors.index.json"), "")
    written = names.to_torch(converted[1]["params"])
    assert len(written) == names.coverage(stored)[0]
    assert all(tensor.tobytes() == stored[name].tobytes() for name, tensor in written.items())

    torch.save(model.state_dict(), bare := tmp_path / "bare.pt")
    if settings:
        message = medseg("convert", bare, "--out", tmp_path / "bare", fails=True)
        assert message.count("--set") == len(settings) and all(f"--set {key}=" in message for key in settings)
    medseg("convert", bare, "--out", tmp_path / "bare", *(f"--set={k}={v}" for k, v in settings.items()))
    np.testing.assert_equal(load_pretrained(tmp_path / "bare"), converted)
    print(table)


def test_verify_names_the_first_layer_that_departs(medseg, distilbert, tmp_path, monkeypatch):
    stream = type(open_checkpoint(fetch(distilbert))).stream

    def with_a_transposed_kernel(checkpoint):
        faulty = checkpoint.layout != "Flax"
        return ((p, x.T if faulty and p == "block_1/key/kernel" else x) for p, x in stream(checkpoint))

    monkeypatch.setattr("conversion.checkpoint.Checkpoint.stream", with_a_transposed_kernel)
    message = medseg("convert", distilbert, "--out", tmp_path / "out", "--verify", fails=True)
    assert "first departs from PyTorch at block_1" in message
    assert list(tmp_path.iterdir()) == [distilbert]


def with_tensors(change):
    return lambda file: torch.save(change(torch.load(file), file), file)


def with_settings(**settings):
    def change(file):
        config = file.with_name("config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))

    return change


def as_overlapping_shards(file):
    shards = {name: shutil.copy(file, file.with_name(name)).name for name in ("1.bin", "2.bin")}
    file.with_name(f"{file.name}.index.json").write_text(json.dumps({"weight_map": shards}))
    file.unlink()


BIAS = "distilbert.transformer.layer.1.ffn.lin1.bias"
FAULTS = {
    "1 missing tensor": with_tensors(lambda state, _: {n: t for n, t in state.items() if n != BIAS}),
    "1 unexpected tensor": with_tensors(lambda state, _: state | {"model.extra": torch.ones(1)}),
    "1 misshapen tensor": with_tensors(lambda state, _: state | {BIAS: torch.ones(3)}),
    "not quantised": with_tensors(lambda state, _: state | {BIAS: state[BIAS].to(torch.int8)}),
    "Two of the shards": as_overlapping_shards,
    "holds a sam model, but": lambda file: shutil.copy(FIXTURES / "meta_sam.pth", file),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:9000]),
    "Git LFS pointer": lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "a web page": lambda file: file.write_text("<html><title>404</title></html>"),
    "NaN or infinite values in transformer.layer.1": with_tensors(
        lambda state, _: state | {BIAS: state[BIAS] / torch.arange(40)}
    ),
    "tokenizer.json is not valid JSON": lambda file: file.with_name("tokenizer.json").write_text(
        '{"model": {'
    ),
    "config.json is not valid JSON": lambda file: file.with_name("config.json").write_text("[" * 10**5),
    "is not the encoder's": lambda file: file.with_name("vocab.txt").write_text("[PAD]\n[UNK]"),
    "claims a depth": with_settings(n_layers=10**9),
    "(11, 24), not (1000000000, 24)": with_settings(vocab_size=10**9),
    "no possible model": with_settings(n_heads=5),
    "give that file": lambda file: file.rename(file.with_name("other.pt")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_gives_one_message_and_leaves_nothing(medseg, distilbert, tmp_path, cause):
    FAULTS[cause](distilbert / "pytorch_model.bin")
    message = medseg("convert", distilbert, "--out", tmp_path / "out", fails=True)
    assert cause in message and message.count("\n") == 1
    assert list(tmp_path.iterdir()) == [distilbert]


def test_a_file_of_another_architecture_is_refused(medseg, tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "linear.pt")
    message = medseg("convert", tmp_path / "linear.pt", "--out", tmp_path / "out", fails=True)
    assert "none of the models that load" in message and "weight, bias" in message
    assert "does not exist" in medseg("convert", "mistyped.pth", "--out", tmp_path / "out", fails=True)


def test_nothing_is_overwritten(medseg, distilbert):
    before = {file: file.read_bytes() for file in distilbert.iterdir()}
    for out in (distilbert, distilbert / "vocab.txt"):
        assert "not empty" in medseg("convert", distilbert, "--out", out, fails=True)
    assert {file: file.read_bytes() for file in distilbert.iterdir()} == before


def test_a_hub_revision_is_fetched_and_recorded(medseg, distilbert, tmp_path, monkeypatch):
    snapshots = {("some-lab/some-model", "v2"): distilbert.rename(tmp_path / "0123abc")}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, **_: snapshots[name, revision]
    )
    medseg("convert", "some-lab/some-model", "--revision", "v2", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/conversion.json").read_text())["revision"] == "0123abc"


def test_a_later_format_is_refused(medseg, distilbert, tmp_path):
    medseg("convert", distilbert, "--out", tmp_path / "out")
    (tmp_path / "out/conversion.json").write_text('{"format_version": 3}')
    with pytest.raises(ConversionError, match="format 3"):
        load_pretrained(tmp_path / "out")


def test_only_verify_needs_pytorch(distilbert, tmp_path):
    code = """
import contextlib, sys
sys.modules["torch"] = None
from medseg_jax import cli
import medseg_jax.porting.export
for option in (["--verify"], []):
    with contextlib.suppress(SystemExit):
        cli.run(sys.argv[1:] + option)
"""
    command = [sys.executable, "-c", code, "convert", distilbert, "--out", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stderr.count("Error: ") == 1 and "pip install '.[torch]'" in result.stderr
    np.testing.assert_equal(load_pretrained(tmp_path / "out"), load_pretrained(distilbert))


@pytest.mark.real_weights
@pytest.mark.parametrize(
    "name",
    [
        "microsoft/swin-tiny-patch4-window7-224",
        "google-bert/bert-base-uncased",
        "facebook/dinov2-small",
        "FacebookAI/roberta-base",
    ],
)
def test_real_weights_verify(medseg, tmp_path, name):
    print(medseg("convert", name, "--out", tmp_path, "--verify"))
