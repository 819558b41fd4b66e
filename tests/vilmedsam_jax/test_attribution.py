import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conversion import load_pretrained, read_tensors
from conversion.twins.m2ib import M2ibTwin
from tests.support import relative_error, shared
from tests.vilmedsam_jax.tiny import CLIP, IDS, clip_variables, normal
from vilmedsam_jax import Clip, attention_rollout, m2ib, m2ib_from_features

IMAGES, NOISE = normal(2, 32, 32, 3), normal(2, 10, 17, 24, seed=1)


def keys(*seeds):
    return jnp.stack([jax.random.key(seed) for seed in seeds])


def attribute(images=IMAGES, ids=IDS, layer=0, beta=0.1, sigma=1.0, dtype=jnp.float32, **randomness):
    clip = Clip(CLIP, dtype)
    return np.asarray(
        m2ib(clip, clip_variables(), images, ids, layer=layer, beta=beta, sigma=sigma, **randomness)
    )


def test_m2ib_matches_the_released_code():
    clip, variables = load_pretrained(shared("golden/m2ib/clip"))
    case = read_tensors(shared("golden/m2ib/case.safetensors"))
    images = case["pixel_values"].transpose(0, 2, 3, 1)
    maps = m2ib(
        clip, variables, images, case["input_ids"], layer=1, beta=0.1, sigma=1.0, noise=case["noise"][None]
    )
    assert relative_error(maps[0], case["attribution"]) < 1e-4


@pytest.mark.parametrize(("layer", "beta", "sigma"), [(0, 0.1, 1.0), (0, 0.5, 2.0), (1, 0.1, 2.0)])
def test_a_batch_matches_the_twin_on_each_image(layer, beta, sigma):
    twin = M2ibTwin(CLIP, clip_variables(), layer, beta, sigma)
    maps = attribute(layer=layer, beta=beta, sigma=sigma, noise=NOISE)
    for index in range(2):
        image = torch.tensor(IMAGES[index, None]).permute(0, 3, 1, 2)
        for run in (twin.as_released, twin.with_cached_features):
            expected = run(image, torch.tensor(IDS[index, None]), torch.tensor(NOISE[index]))
            assert relative_error(maps[index], expected) < 1e-4


@pytest.mark.parametrize(
    "change", [{"sigma": 2.0}, {"beta": 1.0}, {"ids": IDS[::-1]}], ids=["σ", "β", "word"]
)
def test_each_setting_moves_the_map_without_compiling_again(change):
    usual, compiled = attribute(noise=NOISE), m2ib._cache_size()
    assert relative_error(attribute(noise=NOISE, **change), usual) > 1e-2
    assert m2ib._cache_size() == compiled


@pytest.mark.slow
def test_noise_follows_the_key_and_not_the_order_or_the_batch():
    maps = attribute(keys=keys(1, 2))
    assert relative_error(attribute(IMAGES[::-1], IDS[::-1], keys=keys(2, 1))[::-1], maps) < 1e-4
    assert relative_error(attribute(IMAGES[1:], IDS[1:], keys=keys(2)), maps[1:]) < 1e-4
    assert relative_error(attribute(keys=keys(3, 4)), maps) > 1e-2


def test_one_image_serves_several_words_each_with_its_own_settings():
    maps = attribute(IMAGES[:1], beta=np.array([0.1, 0.5]), sigma=np.array([1.0, 2.0]), keys=keys(1, 2))
    assert relative_error(maps[0], attribute(IMAGES[[0, 0]], keys=keys(1, 2))[0]) < 1e-4
    assert relative_error(maps[1], attribute(IMAGES[[0, 0]], beta=0.5, sigma=2.0, keys=keys(1, 2))[1]) < 1e-4


def test_a_flat_map_is_zeros():
    features, text = np.ones((1, 17, 24), np.float32), np.zeros((1, 12), np.float32)
    maps = m2ib_from_features(Clip(CLIP), clip_variables(), features, text, layer=1, noise=NOISE[:1])
    np.testing.assert_array_equal(maps, np.zeros((1, 32, 32)))


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**16), st.floats(0.001, 10), st.floats(0.1, 10))
def test_maps_span_zero_to_one(seed, beta, sigma):
    maps = attribute(normal(2, 32, 32, 3, seed=seed), beta=beta, sigma=sigma, keys=keys(seed, seed + 1))
    np.testing.assert_allclose([maps.min((1, 2)), maps.max((1, 2))], [[0, 0], [1, 1]], atol=1e-6)


def test_a_bfloat16_clip_gives_nearly_the_same_float32_map():
    maps = attribute(noise=NOISE, dtype=jnp.bfloat16)
    assert maps.dtype == np.float32
    assert np.corrcoef(maps.ravel(), attribute(noise=NOISE).ravel())[0, 1] > 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": 2, "noise": NOISE}, "from 0 to 1"),
        ({"layer": -1, "noise": NOISE}, "from 0 to 1"),
        ({}, "either"),
        ({"noise": NOISE[:1]}, "its own key"),
    ],
)
def test_mistaken_arguments_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        attribute(**arguments)


@torch.no_grad()
def test_rollout_matches_the_product_of_the_twins_attention():
    twin = M2ibTwin(CLIP, clip_variables(), layer=0).clip
    twin.set_attn_implementation("eager")
    rollout = torch.eye(17)
    for weights in twin.vision_model(
        torch.tensor(IMAGES).permute(0, 3, 1, 2), output_attentions=True
    ).attentions:
        rollout = (weights.mean(1) + torch.eye(17)) / 2 @ rollout
    expected = torch.nn.functional.interpolate(rollout[:, 0, 1:].view(2, 1, 4, 4), 32, mode="bilinear")[:, 0]
    expected -= expected.amin((1, 2), keepdim=True)
    expected /= expected.amax((1, 2), keepdim=True)
    assert relative_error(attention_rollout(Clip(CLIP), clip_variables(), IMAGES), expected) < 1e-4
