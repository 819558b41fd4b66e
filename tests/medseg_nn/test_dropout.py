"""Dropout and stochastic depth: alone, through rematerialisation, and in both models."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.errors import InvalidRngError

from l3seg_jax import L3Seg, L3SegConfig, PlainVitConfig, SwinConfig
from medseg_nn import BertConfig
from medseg_nn.dropout import drop_path, drop_path_rates, dropout
from medseg_nn.remat import call_rematerialised
from tests.support import randomised, relative_error
from tests.vilmedsam_jax import tiny
from vilmedsam_jax import ViLMedSAM

IMAGES, IDS, TEXT = tiny.normal(8, 8, 8, 3), np.ones((8, 2), int), BertConfig(9, 8, 1, 1, 8)
SWIN = SwinConfig(1, patch=2, width=4, depths=(1, 1), heads=(1, 1), window=2)
VIT = PlainVitConfig(image_size=8, patch=4, width=8, depth=2, heads=1, mlp_width=8)
SAM = dataclasses.replace(tiny.MODEL, image_size=8)
MODELS = {
    "swin": (L3Seg, L3SegConfig(SWIN, TEXT, "frozen"), (IMAGES, IDS)),
    "vit": (L3Seg, L3SegConfig(VIT, TEXT, "frozen", pyramid_width=2), (IMAGES, IDS)),
    "sam": (ViLMedSAM, SAM, tiny.inputs(SAM, 8)),
}


def build(name, **changes):
    module, config, inputs = MODELS[name]
    model = module(dataclasses.replace(config, **changes))
    return model, randomised(jax.eval_shape(model.init, jax.random.key(0), *inputs)), inputs


def assert_remat_changes_nothing(loss, params):
    """`loss(params, key, remat)` is to depend on the key, but not on `remat`."""
    step = jax.jit(jax.value_and_grad(loss), static_argnums=2)
    results = [
        step(params, jax.random.key(seed), remat) for seed, remat in [(0, False), (0, True), (1, True)]
    ]
    plain, recomputed, reseeded = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(r)]) for r in results)
    assert recomputed[0] == pytest.approx(plain[0], 1e-5)
    assert relative_error(recomputed[1:], plain[1:]) < 1e-5 < 1e-2 < relative_error(reseeded[1:], plain[1:])


def test_values_or_whole_examples_are_dropped_and_the_mean_is_kept():
    class Both(nn.Module):
        def __call__(self, x):
            return dropout(self, x, 0.2), drop_path(self, x, 0.2)

    values, paths = Both().apply({}, jnp.ones((2000, 4)), rngs={"dropout": jax.random.key(0)})
    for dropped in (values, paths):
        assert set(np.unique(dropped)) == {0, 1.25} and abs(np.mean(dropped) - 1) < 0.03
    assert np.ptp(np.asarray(values), axis=1).any() and not np.ptp(np.asarray(paths), axis=1).any()


def test_rates_rise_linearly():
    assert drop_path_rates(0.3, 4) == pytest.approx([0, 0.1, 0.2, 0.3])
    assert drop_path_rates(0.3, 1) == [0.3]


class Layer(nn.Module):
    def setup(self):
        self.dense, self.drop = nn.Dense(3), nn.Dropout(0.5)

    def __call__(self, x, *, train):
        return x + self.drop(jnp.tanh(self.dense(x)), deterministic=not train)


class Stack(nn.Module):
    remat: bool = False

    @nn.compact
    def __call__(self, x):
        shared, other = Layer(), Layer()
        for layer in (shared, other, shared):
            x = call_rematerialised(layer, x, train=True) if self.remat else layer(x, train=True)
        return shared(x, train=True)


def test_a_users_layer_draws_the_same_masks_under_remat_however_often_it_is_called():
    """The interceptor, like one that adds adapters, has ended by the time of the backward pass."""

    def doubling_dense(call, args, kwargs, context):
        output = call(*args, **kwargs)
        return 2 * output if isinstance(context.module, nn.Dense) else output

    def loss(variables, key, remat):
        with nn.intercept_methods(doubling_dense):
            return jnp.square(Stack(remat).apply(variables, IMAGES, rngs={"dropout": key})).mean()

    assert_remat_changes_nothing(loss, randomised(jax.eval_shape(Stack().init, jax.random.key(0), IMAGES)))


@pytest.mark.parametrize(
    "name", ["vit", *(pytest.param(name, marks=pytest.mark.slow) for name in ("swin", "sam"))]
)
def test_stochastic_depth_is_the_same_under_remat(name):
    model, variables, (images, _) = build(name, stochastic_depth=0.5)

    def loss(params, key, remat):
        variant = model.clone(config=dataclasses.replace(model.config, remat=remat))
        encoded = variant.apply(
            {"params": params}, images, train=True, method="encode_image", rngs={"dropout": key}
        )
        return jnp.sin(jax.tree.leaves(encoded)[-1]).mean()

    assert_remat_changes_nothing(loss, variables["params"])


@pytest.mark.parametrize("name", MODELS)
def test_only_training_at_a_positive_rate_draws(name):
    plain, variables, inputs = build(name)

    def trace(train, **rates):
        model = plain.clone(config=dataclasses.replace(plain.config, **rates))
        return jax.eval_shape(
            lambda v: model.apply(v, *inputs, train=train, mutable="batch_stats"), variables
        )

    trace(True)
    trace(False, dropout=0.1, stochastic_depth=0.1)
    for rate in ("dropout", "stochastic_depth"):
        with pytest.raises(InvalidRngError, match="dropout"):
            trace(True, **{rate: 0.1})
        with pytest.raises(ValueError, match=f"{rate} must be"):
            dataclasses.replace(plain.config, **{rate: 1})
