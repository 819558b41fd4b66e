"""Plain ViTs, loaded from files that `transformers` wrote, against `transformers` itself."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
import torch
import transformers

from conversion import ConversionError, load_pretrained
from conversion.twins.encoders import vit_config
from l3seg_jax import PlainVitConfig
from medseg_nn.resize import resize_bicubic
from tests import repositories
from tests.conversion.adapters import add_adapters
from tests.conversion.support import assert_parity
from tests.support import relative_error


def assert_ladder(source, reference, *sizes):
    """The first block, the last and the whole model, all with L³ factors."""
    module, variables = add_adapters(*load_pretrained(source), reference)
    config = module.config
    options = {"interpolate_pos_encoding": True} if config.kind == "vit" else {}
    apply = functools.partial(module.apply, capture_intermediates=lambda layer, _: len(layer.path) == 1)
    for size in sizes:
        images = np.random.default_rng(0).standard_normal((2, *size, 3), np.float32)
        features, state = jax.jit(apply)(variables, images)
        with torch.no_grad():
            expected = reference(
                torch.tensor(images).permute(0, 3, 1, 2), output_hidden_states=True, **options
            )
        for index in (0, config.depth - 1):
            (actual,) = state["intermediates"][f"block_{index}"]["__call__"]
            assert_parity(actual, expected.hidden_states[index + 1])
        grid = [side // config.patch for side in size]
        assert_parity(features, expected.last_hidden_state[:, 1 + config.registers :].unflatten(1, grid))


@pytest.mark.parametrize("antialias", [False, True])
def test_bicubic_resizing_equals_pytorchs(antialias):
    x = np.random.default_rng(0).standard_normal((7, 7, 2), np.float32)
    sizes = [(16, 16), (3, 10), (7, 1)]
    resized = jax.jit(lambda x: [resize_bicubic(x, size, antialias) for size in sizes])(x)
    for size, actual in zip(sizes, resized, strict=True):
        expected = torch.nn.functional.interpolate(
            torch.tensor(x).permute(2, 0, 1)[None], size, mode="bicubic", antialias=antialias
        )
        assert relative_error(actual, expected[0].permute(1, 2, 0)) < 1e-5


@pytest.mark.parametrize("kind", repositories.SMALL_VITS)
def test_a_size_that_is_neither_square_nor_whole_patches(tmp_path, kind):
    model = repositories.small_vit(kind)
    model.save_pretrained(tmp_path)
    assert_ladder(tmp_path, model.base_model, (14, 31))


@pytest.mark.parametrize(
    "change",
    [{"use_swiglu_ffn": True}, {"qkv_bias": False}, {"hidden_act": "relu"}, {"image_size": [20, 24]}],
)
def test_what_is_not_supported_is_named(tmp_path, change):
    repositories.small_vit("dinov2").save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ConversionError, match=f"sets {next(iter(change))} to .* supported"):
        load_pretrained(tmp_path)


def test_only_one_kind_has_registers():
    assert vit_config(PlainVitConfig("dinov2_with_registers", registers=3)).num_register_tokens == 3
    with pytest.raises(ValueError, match="has registers"):
        dataclasses.replace(PlainVitConfig(), registers=4)


@pytest.mark.real_weights
def test_real_dinov2():
    name = "facebook/dinov2-small"
    assert load_pretrained(name)[0].config == PlainVitConfig()
    assert_ladder(name, transformers.AutoModel.from_pretrained(name), (224, 224), (150, 303))
