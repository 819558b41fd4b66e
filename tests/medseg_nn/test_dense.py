import dataclasses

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


@pytest.mark.parametrize("swapped", [{0}, {1}, {0, 1, 2}])
def test_swapping_unnamed_layers_and_merging_gives_the_pretrained_outputs(swapped):
    class Model(nn.Module):
        swapped: frozenset = frozenset()

        @nn.compact
        def __call__(self, x):
            for index in range(3):
                x = (L3Dense if index in self.swapped else nn.Dense)(12)(x)
            return x

    pretrained, model = randomised(jax.eval_shape(Model().init, KEY, X)), Model(frozenset(swapped))
    initial = randomised(jax.eval_shape(model.init, KEY, X), seed=1)
    initial = jax.tree.map_with_path(lambda path, leaf: leaf * ("b_" not in path[-1].key), initial)
    variables = merge(initial, pretrained)
    np.testing.assert_allclose(
        jax.jit(model.apply)(variables, X), jax.jit(Model().apply)(pretrained, X), atol=1e-5
    )


def test_the_mask_passes_over_layers_that_are_only_called_like_adapters():
    matrix, vector = np.ones((2, 2)), np.ones(2)
    params = {
        "l3": {"kernel": matrix, "bias": vector, "lora": {"a": matrix, "b": matrix}},
        "lora": {"a": {"kernel": matrix}, "b": {"kernel": matrix}},
        "mixer": {"lora": {"a": matrix, "scale": vector}},
    }
    trainable, _ = partition(params, trainable_mask(params))
    assert jax.tree.map(np.ndim, trainable) == {"l3": {"lora": {"a": 2, "b": 2}}}


@pytest.mark.parametrize("leaf", [jax.ShapeDtypeStruct((4, 2), "float32"), "a label"])
def test_the_mask_knows_a_factor_without_its_fellows(leaf):
    assert trainable_mask({"query": {"l3": {"b_beta": leaf}}}) == {"query": {"l3": {"b_beta": True}}}


def test_l3_has_every_option_of_flax_dense():
    flax_options, options = ({f.name for f in dataclasses.fields(layer)} for layer in (nn.Dense, L3Dense))
    assert flax_options <= options


@pytest.mark.parametrize(
    ("input_dtype", "options"),
    [
        ("bfloat16", {}),
        ("bfloat16", {"param_dtype": jnp.bfloat16}),
        ("float32", {"dtype": jnp.bfloat16, "use_bias": False}),
        ("int32", {"bias_init": nn.initializers.ones, "precision": "highest"}),
        ("float32", {"kernel_init": nn.with_partitioning(nn.initializers.ones, (None, "model"))}),
        ("float32", {"dot_general": lambda *args, **kwargs: 2 * jax.lax.dot_general(*args, **kwargs)}),
        ("float32", {"promote_dtype": lambda *arrays, dtype: [a.astype("float16") for a in arrays]}),
    ],
)
def test_l3_follows_the_options_and_dtypes_of_flax_dense(input_dtype, options):
    x = X[0].astype(jnp.dtype(input_dtype))
    dense, layer = nn.Dense(7, **options), L3Dense(7, **options)
    expected, shapes = (jax.eval_shape(each.init_with_output, KEY, x) for each in (dense, layer))
    factors = shapes[1]["params"].pop("l3")
    assert factors["a_beta"].dtype == options.get("param_dtype", jnp.float32)
    assert shapes == expected
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.3, leaf.dtype), shapes[1])
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), {"params": {"l3": factors}})
    outputs = jax.jit(lambda v: (layer.apply(merge(v, zeros), x), dense.apply(v, x)))(variables)
    np.testing.assert_array_equal(*outputs, strict=True)
