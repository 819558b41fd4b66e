import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict, freeze
from flax.traverse_util import flatten_dict

from medseg_nn import AdaptedDense, L3Dense, add_adapters, merge, partition, trainable_mask
from medseg_nn import nnx as medseg_nnx
from tests.support import randomised, relative_error

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 5, 6)).astype(np.float32)


def formula(layer, x):
    """A dense layer in NumPy, from rows to rows."""
    y = x @ layer["kernel"].reshape(x.shape[-1], -1) + np.ravel(layer.get("bias", 0))
    if "lora" in layer:
        return y + x @ layer["lora"]["a"] @ layer["lora"]["b"]
    if "l3" in layer:
        gamma, beta = (x @ layer["l3"][f"a_{term}"] @ layer["l3"][f"b_{term}"] for term in ("gamma", "beta"))
        return (1 + gamma) * y + beta
    return y


def attention_formula(params, x):
    q, k, v = (formula(params[name], x).reshape(2, 5, 2, 3) for name in ("query", "key", "value"))
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(3))
    attended = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    return formula(params["out"], attended.reshape(2, 5, 6))


def weights(module):
    return randomised(jax.eval_shape(module.init, KEY, X))


def add_shapes(module, params, targets, **options):
    """`add_adapters`, without the time that it takes to compile random draws."""
    models = []

    def add():
        model, new = add_adapters(module, params, targets, 2, key=KEY, **options)
        models.append(model)
        return new

    shapes = jax.eval_shape(add)
    return models[0], shapes


def adapted(module, targets="*", **options):
    """The new module and its parameters, none of which is zero."""
    model, variables = add_shapes(module, weights(module), targets, **options)
    assert jax.tree.map(np.shape, weights(model)) == jax.tree.map(np.shape, variables)
    return model, randomised(variables)["params"]


def run(model, params, **options):
    return jax.jit(lambda params: model.apply({"params": params}, X, **options))(params)


def trace(model, key):
    return model.init(key, X)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < 1e-5


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(6)(x)


class Model(nn.Module):
    def setup(self):
        self.encoder, self.head = Encoder(), nn.Dense(6)

    def __call__(self, x):
        return self.head(self.head(self.encode(x)))

    def encode(self, x):
        return self.encoder(x)


def model_formula(params, x):
    return formula(params["head"], formula(params["head"], formula(params["encoder"]["Dense_0"], x)))


@pytest.mark.parametrize(("kind", "use_bias"), [("l3", True), ("lora", False)])
def test_attention_starts_the_same_and_follows_the_formula(kind, use_bias):
    original = nn.MultiHeadDotProductAttention(2, use_bias=use_bias)
    pretrained = weights(original)["params"]
    model, params = add_adapters(original, pretrained, ["*/query", "out"], 2, key=KEY, kind=kind)
    assert_close(run(model, params), attention_formula(pretrained, X))
    factors, frozen = partition(params, trainable_mask(params))
    assert {path[:2] for path in flatten_dict(factors)} == {("query", kind), ("out", kind)}
    jax.tree.map(np.testing.assert_array_equal, frozen, pretrained)
    params = randomised(params)
    assert_close(run(model, params), attention_formula(params, X))


def test_any_axes_may_be_contracted():
    model, params = adapted(nn.DenseGeneral((3, 4), axis=(-1, 0)))
    assert_close(run(model, params), formula(params, X.transpose(1, 0, 2).reshape(5, 12)).reshape(5, 3, 4))


def test_each_batch_index_has_its_own_factors():
    model, params = adapted(nn.DenseGeneral(4, batch_dims=(0,)))
    expected = [formula(jax.tree.map(lambda leaf, n=n: leaf[n], params), X[n]) for n in range(2)]
    assert_close(run(model, params), np.stack(expected))


def test_every_way_to_call_a_model_applies_its_adapters():
    model, params = adapted(Model())
    assert isinstance(model, Model)
    assert model == adapted(Model())[0] != Model()
    assert_close(run(model, params), model_formula(params, X))
    assert_close(jax.jit(jax.vmap(model.apply, (None, 0)))({"params": params}, X), model_formula(params, X))
    encoded = formula(params["encoder"]["Dense_0"], X)
    for method in ("encode", Model.encode, model.encode, lambda model, x: model.encoder(x)):
        assert_close(run(model, params, method=method), encoded)
    bound = model.bind({"params": params})
    encoder, variables = bound.encoder.unbind()
    for encode in (bound.encode, bound.encoder, lambda x: encoder.apply(variables, x)):
        assert_close(jax.jit(lambda x, encode=encode: encode(x))(X), encoded)


def test_an_adapted_model_can_be_part_of_another():
    model, params = adapted(Model())
    outer = nn.Sequential([model])
    assert jax.tree.structure(weights(outer)["params"]["layers_0"]) == jax.tree.structure(params)
    assert_close(run(outer, {"layers_0": params}), model_formula(params, X))


def test_rngs_keywords_and_other_collections_pass_through():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x, *, train=False):
            x = nn.BatchNorm(use_running_average=not train)(nn.Dense(6)(inputs=x))
            return nn.Dropout(0.5, deterministic=not train)(x)

    def step(model, variables):
        options = {"train": True, "rngs": {"dropout": KEY}, "mutable": "batch_stats"}
        return jax.jit(lambda variables: model.apply(variables, X, **options))(variables)

    variables = weights(Noisy())
    result = step(*add_adapters(Noisy(), variables, ["Dense_0"], 2, key=KEY))
    jax.tree.map(assert_close, result, step(Noisy(), variables))


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(6, name="dense")(x), None


class Scanned(nn.Module):
    axis: int = 0

    @nn.compact
    def __call__(self, x):
        steps = nn.scan(
            nn.remat(Step), variable_axes={"params": self.axis}, split_rngs={"params": True}, length=3
        )
        return steps(name="steps")(x, None)[0]


@pytest.mark.parametrize(("axis", "init"), [(0, None), (1, trace)])
def test_scanned_and_rematerialised_layers_have_factors_and_gradients_each(axis, init):
    model, params = adapted(Scanned(axis), init=init)
    expected = X
    for n in range(3):
        layer = jax.tree.map(lambda leaf, n=n: leaf.take(n, axis), params["steps"]["dense"])
        expected = formula(layer, expected)
    assert_close(run(model, params), expected)
    factors, frozen = partition(params, trainable_mask(params))
    gradients = jax.jit(jax.grad(lambda factors: run(model, merge(factors, frozen)).sum()))(factors)
    assert all(np.all(gradient) for gradient in jax.tree.leaves(gradients))


def test_a_jitted_part_does_not_reuse_the_originals_trace():
    original = nn.Sequential([nn.jit(Encoder)()])
    model, params = adapted(original)
    run(original, params)
    assert_close(run(model, params), formula(params["layers_0"]["Dense_0"], X))


def test_subclasses_and_our_own_layers_are_adapted_once():
    class Doubled(nn.Dense):
        def __call__(self, x):
            return 2 * super().__call__(x)

    layers = [Doubled(6), nn.remat(nn.Dense)(6), AdaptedDense(6), L3Dense(6, 2)]
    model, params = adapted(nn.Sequential(layers), "layers_[012]")
    expected = 2 * formula(params["layers_0"], X)
    for n in (1, 2, 3):
        expected = formula(params[f"layers_{n}"], expected)
    assert_close(run(model, params), expected)


def test_frozen_and_boxed_parameters_keep_their_form_and_the_output_its_dtype():
    boxed = nn.with_partitioning(nn.initializers.ones, (None, "model"))
    original = nn.Dense(6, dtype="bfloat16", kernel_init=boxed)
    model, variables = add_adapters(original, freeze(original.init(KEY, X)), ["*"], 2, key=KEY)
    assert isinstance(variables, FrozenDict)
    assert variables["params"]["kernel"].names == (None, "model")
    np.testing.assert_array_equal(*(run(m, variables["params"]) for m in (model, original)), strict=True)


def test_a_second_call_adapts_other_layers_but_not_the_same():
    model, params = adapted(Model(), "head")
    with pytest.raises(ValueError, match="'head', where there is an adapter already"):
        add_adapters(model, params, ["*"], key=KEY)
    model, params = add_shapes(model, params, ["encoder/*"], kind="lora")
    params = randomised(params)
    assert_close(run(model, params), model_formula(params, X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["layers_0/*", "*/haed"]}, "'\\*/haed' matches no layer.*first: 'layers_0/head'"),
        ({"targets": ["layers_1"]}, "matches only 'layers_1', and no dense layer"),
        ({"targets": ["layers_1"], "init": trace}, "matches only 'layers_1', and no dense layer"),
        ({"targets": ["layers_0"]}, "matches only 'layers_0'"),
        ({"targets": []}, "empty"),
        ({"targets": ["*"], "rank": 0}, "at least 1"),
        ({"targets": ["*"], "kind": "L3"}, "must be one of"),
    ],
)
def test_mistakes_are_explained(options, message):
    model = nn.Sequential([Model(), nn.Conv(6, (3, 3))])
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: add_adapters(model, weights(model), key=KEY, **options))


def test_parameters_without_the_factors_are_refused():
    with pytest.raises(ValueError, match="lack factors"):
        adapted(Model())[0].apply(weights(Model()), X)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Conv(6, (3,)), "is a Conv, not a dense layer"),
        (nn.DenseGeneral((2, 3), use_bias=False), "several"),
    ],
)
def test_a_layer_that_its_parameters_do_not_show_is_refused_until_traced(layer, message):
    original = nn.Sequential([nn.Dense(6), layer])
    with pytest.raises(ValueError, match=f"{message}.*init="):
        model, variables = add_shapes(original, weights(original), ["*"])
        jax.eval_shape(model.apply, variables, X)
    model, params = adapted(original, init=trace)
    assert ("l3" in params["layers_1"]) == isinstance(layer, nn.DenseGeneral)
    jax.eval_shape(model.apply, {"params": params}, X)


def randomise(model):
    """Gives an NNX model's parameters random values, and returns them."""
    state = nnx.state(model, nnx.Param)
    params = randomised(nnx.to_pure_dict(state))
    nnx.replace_by_pure_dict(state, jax.tree.map(jax.numpy.asarray, params))
    nnx.update(model, state)
    return params


def zeros(layer, *sizes, **options):
    return layer(*sizes, kernel_init=nn.initializers.zeros, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("kind", ["l3", "lora"])
def test_nnx_attention_follows_the_formula_and_the_original_stays(kind):
    original = zeros(nnx.MultiHeadAttention, 2, 6, decode=False)
    expected, call = attention_formula(randomise(original), X), nnx.jit(lambda model: model(X))
    model = medseg_nnx.add_adapters(original, ["*/query", "out"], 2, key=KEY, kind=kind)
    assert_close(call(model), expected)
    factors = flatten_dict(nnx.to_pure_dict(nnx.state(model, medseg_nnx.AdapterParam)))
    assert {path[:2] for path in factors} == {("query", kind), ("out", kind)}
    params = randomise(model)
    assert_close(call(model), attention_formula(params, X))
    assert_close(call(original), expected)
    assert type(original.query) is nnx.LinearGeneral and not hasattr(original.query, kind)


def test_nnx_layers_may_be_shared_and_stacked():
    class Twice(nnx.Module):
        def __init__(self):
            self.first = self.second = zeros(nnx.Linear, 6, 6)

    model = medseg_nnx.add_adapters(nnx.vmap(Twice, axis_size=2)(), ["first"], 2, key=KEY)
    params = randomise(model)["first"]
    y = nnx.jit(nnx.vmap(lambda model, x: model.second(model.first(x))))(model, X)
    layer = jax.tree.map(lambda leaf: leaf[1], params)
    assert_close(y[1], formula(layer, formula(layer, X[1])))


def test_nnx_mistakes_are_explained():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    original = nnx.Sequential(zeros(nnx.Linear, 6, 6), zeros(nnx.Conv, 6, 6, 3), zeros(Doubled, 6, 6))
    model = medseg_nnx.add_adapters(original, ["layers/0"], 2, key=KEY)
    for n, message in enumerate(["adapter already", "no dense layer", "of its own", "matches no layer"]):
        with pytest.raises(ValueError, match=message):
            medseg_nnx.add_adapters(model, [f"layers/{n}"], key=KEY)
    with pytest.raises(TypeError, match=r"medseg_nn\.nnx\.add_adapters"):
        add_adapters(original, {}, ["*"], key=KEY)
