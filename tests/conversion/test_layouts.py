"""Files without a Hugging Face configuration, and the many ways of saving one model."""

import functools
import shutil

import jax
import numpy as np
import pytest
import safetensors.torch
import torch

from conversion import ConversionError, load_pretrained, read_tensors
from conversion.checkpoint import open_checkpoint
from conversion.families.swin_settings import timm_settings
from conversion.sources import fetch
from tests import repositories
from tests.conversion.support import FIXTURES, assert_parity
from tests.support import relative_error

SOURCES = {
    "timm_swin": "swin",
    "timm_swinv2": "swinv2",
    "microsoft_swin.pth": "swin",
    "microsoft_swinv2.pth": "swinv2",
    "meta_sam.pth": "sam",
}


@functools.partial(jax.jit, static_argnums=0)
def apply(module, variables, inputs):
    features = module.apply(variables, inputs)
    return getattr(features, "final", features)


def features_of(loaded, family):
    case = read_tensors(FIXTURES / f"{family}_case.safetensors")
    return apply(*loaded, case["images"].transpose(0, 2, 3, 1)), case["features"]


@pytest.mark.parametrize("source", SOURCES)
def test_a_conversion_matches_the_library_that_wrote_it_and_goes_back_exactly(medseg, tmp_path, source):
    medseg("convert", FIXTURES / source, "--out", tmp_path)
    module, variables = load_pretrained(tmp_path)
    assert_parity(*features_of((module, variables), SOURCES[source]))

    original = open_checkpoint(fetch(FIXTURES / source))
    written = original.names.to_torch(variables["params"])
    assert len(written) == original.names.coverage(original.tensors)[0]
    for name, tensor in written.items():
        stored = np.asarray(original.tensors[name])
        assert tensor.astype(stored.dtype).tobytes() == stored.tobytes(), name


def test_windows_that_shapes_cannot_tell_are_asked_for(tmp_path):
    file = shutil.copy(FIXTURES / "timm_swinv2/model.safetensors", tmp_path)
    with pytest.raises(ConversionError, match=r"--set image_size=.*--set window_size=.*--set pretrained_"):
        load_pretrained(file)
    with pytest.raises(ConversionError, match=r"window is not a setting.*window_size"):
        load_pretrained(file, settings={"window": 8})

    settings = {"image_size": "64", "window_size": "8", "pretrained_window_sizes": "6,6,3"}
    assert_parity(*features_of(load_pretrained(file, settings=settings), "swinv2"))
    guessed = load_pretrained(file, settings=settings | {"pretrained_window_sizes": "0,0,0"})
    assert relative_error(*features_of(guessed, "swinv2")) > 1e-2


@pytest.mark.parametrize(
    ("name", "window", "pretrained"),
    [
        ("swinv2_tiny_window8_256", 8, [0, 0, 0, 0]),
        ("swinv2_base_window12to24_192to384", 24, [12, 12, 12, 6]),
    ],
)
def test_timms_published_names_state_their_windows(name, window, pretrained):
    assert timm_settings({"architecture": name}) == {
        "window_size": window,
        "pretrained_window_sizes": pretrained,
    }


def as_views(state):
    """Every tensor in one shared storage, matrices column by column."""
    storage = torch.cat([tensor.t().flatten() for tensor in state.values()])
    pieces = storage.split([tensor.numel() for tensor in state.values()])
    return {name: p.view(t.t().shape).t() for (name, t), p in zip(state.items(), pieces, strict=True)}


def with_optimiser(state):
    moments = {index: {"exp_avg": t, "exp_avg_sq": t} for index, t in enumerate(state.values())}
    return {"model": state, "optimizer": {"state": moments}, "epoch": 3}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("weights.safetensors", lambda state: {name: tensor.clone() for name, tensor in state.items()}),
        ("views.bin", as_views),
        ("training.pth", with_optimiser),
        ("parallel.pt", lambda state: {"state_dict": {f"module.{name}": t for name, t in state.items()}}),
    ],
    ids=["safetensors", "strided", "optimiser", "parallel"],
)
def test_every_way_of_saving_gives_the_models_features(tmp_path, name, wrap, dtype):
    model = repositories.small_distilbert().to(dtype)
    save = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
    save(wrap(model.state_dict()), tmp_path / name)
    ids = np.arange(10).reshape(2, 5)
    expected = model.float().base_model(torch.tensor(ids)).last_hidden_state.detach()
    assert_parity(apply(*load_pretrained(tmp_path / name, settings={"n_heads": 3}), ids), expected)


def test_a_file_uses_the_configuration_beside_it(tmp_path):
    folder = repositories.write_small_distilbert(tmp_path)
    file = shutil.copy(folder / "pytorch_model.bin", folder / "finetuned.pt")
    np.testing.assert_equal(load_pretrained(file), load_pretrained(folder))
    with pytest.raises(ConversionError, match="n_heads cannot be set"):
        load_pretrained(file, settings={"n_heads": 2})
