"""The shortcuts that a command takes before its first step."""

import dataclasses
import json

import flax.errors
import jax
import numpy as np
import pytest

from medseg_jax import UserError
from medseg_jax.models.initial import _PHILOX, initial_variables
from medseg_jax.models.registry import read_saved_model
from medseg_nn import AdaptedDense, Adapter, Bert, BertConfig
from medseg_nn.parameters import variable_shapes

BERT = Bert(BertConfig(vocabulary=9, width=4, depth=1, heads=2, mlp_width=4))
IDS = np.zeros((1, 3), np.int32)


def test_new_variables_are_those_that_flax_draws():
    layer, x, kernel = AdaptedDense(4, Adapter("l3", 2)), np.ones((1, 3)), np.ones((3, 4), np.float32)
    expected = layer.init(jax.random.key(7, impl="rbg"), x)
    assert jax.tree.map(np.shape, variable_shapes(layer.init, x)) == jax.tree.map(np.shape, expected)
    expected["params"]["kernel"] = kernel
    found = initial_variables(layer, [x], {"params": {"kernel": kernel}}, 7, None)
    jax.tree.map(np.testing.assert_array_equal, found, expected | {"batch_stats": {}})


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_every_platform_draws_with_one_generator(platform):
    draw = jax.jit(lambda: jax.random.normal(jax.random.key(7, impl=_PHILOX), (3,)))
    assert "PHILOX" in draw.trace().lower(lowering_platforms=(platform,)).as_text()


def test_a_parameter_of_another_shape_is_refused():
    with pytest.raises(flax.errors.ScopeParamShapeError):
        AdaptedDense(4).apply({"params": {"kernel": np.ones((3, 4)), "bias": np.ones(1)}}, np.ones((1, 3)))


def test_shapes_that_fitted_once_excuse_neither_other_weights_nor_another_model(tiny_run):
    variables = variable_shapes(BERT.init, IDS) | {"batch_stats": {}}
    saved = dataclasses.replace(read_saved_model(tiny_run), variables=variables)
    assert initial_variables(BERT, [IDS], {}, 0, saved) == variables
    with pytest.raises(UserError, match="params/block_1"):
        initial_variables(Bert(dataclasses.replace(BERT.config, depth=2)), [IDS], {}, 0, saved)
    with pytest.raises(UserError, match="params/stray"):
        initial_variables(BERT, [IDS], {"params": {"stray": np.ones(1)}}, 0, saved)


def test_the_command_tells_its_version(medseg):
    assert medseg("--version") == json.loads(medseg("info", "--json"))["version"] + "\n"
