import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from medseg_nn import AdaptedDense, Adapter, L3Dense, merge, partition, trainable_mask
from tests.support import randomised, relative_error

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 5, 12)).astype(np.float32)


@settings(max_examples=8)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.lists(st.integers(1, 3), max_size=3))
def test_l3_is_the_papers_equation(inputs, outputs, rank, batch):
    x = np.random.default_rng(1).normal(size=(*batch, inputs)).astype(np.float32)
    layer = L3Dense(outputs, rank)
    variables = randomised(jax.eval_shape(layer.init, KEY, x))
    p, factors = variables["params"], variables["params"]["l3"]
    gamma, beta = (x @ factors[f"a_{term}"] @ factors[f"b_{term}"] for term in ("gamma", "beta"))
    expected = (1 + gamma) * (x @ p["kernel"] + p["bias"]) + beta
    assert relative_error(jax.jit(layer.apply)(variables, x), expected) < 1e-5


@pytest.mark.parametrize("layer", [L3Dense(7), AdaptedDense(7, Adapter("lora"))])
def test_an_adapted_layer_starts_as_flax_dense_with_the_same_paths(layer):
    dense = randomised(nn.Dense(7).init(KEY, X))
    variables = merge(layer.init(KEY, X), dense)
    np.testing.assert_allclose(layer.apply(variables, X), nn.Dense(7).apply(dense, X), atol=1e-6)


@pytest.mark.parametrize("features", [5, 12, 15])
def test_the_identity_form_starts_as_the_first_channels(features):
    y, variables = L3Dense(features, identity=True).init_with_output(KEY, X)
    assert list(variables["params"]) == ["l3"]
    np.testing.assert_array_equal(y[..., :12], X[..., :features])
    assert not y[..., 12:].any()


def test_factors_are_drawn_as_in_the_paper():
    factors = L3Dense(4).init(KEY, jnp.zeros(2000))["params"]["l3"]
    assert factors["a_gamma"].std() == pytest.approx(1e-3, rel=0.05)
    assert not np.array_equal(factors["a_gamma"], factors["a_beta"])


def test_the_mask_selects_factors_and_named_paths():
    params = nn.Sequential([L3Dense(4), nn.LayerNorm(), nn.Dense(2)]).init(KEY, X)["params"]
    trainable, frozen = partition(params, trainable_mask(params, also=["layers_2/*"]))
    assert {name: sorted(layer) for name, layer in trainable.items()} == {
        "layers_0": ["l3"],
        "layers_2": ["bias", "kernel"],
    }
    assert jax.tree.structure(merge(trainable, frozen)) == jax.tree.structure(params)
    with pytest.raises(ValueError, match="matches no parameter"):
        trainable_mask(params, also=["head/*"])
