import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from conversion.families.l3seg import l3seg_names
from conversion.trained import Architecture
from conversion.twins import l3seg as twins
from conversion.twins.verification import verify_model
from l3seg_jax import L3Seg, L3SegConfig, PlainVitConfig, SwinConfig
from medseg_nn import BertConfig, dice_bce_loss, merge, partition
from tests.support import randomised, relative_error

SMALL = L3SegConfig(
    SwinConfig(image_size=64, width=8, depths=(2, 1, 1), heads=(1, 2, 4), window=4),
    BertConfig(vocabulary=50, width=24, depth=1, heads=2, mlp_width=32),
    rank=3,
)
V1_WITH_BERT = {
    "vision": dataclasses.replace(SMALL.vision, version=1, window=3),
    "text": dataclasses.replace(SMALL.text, token_types=2),
    "remat": True,
}
DINOV2_WITH_ROBERTA = {
    "vision": PlainVitConfig(image_size=56, width=12, depth=1, heads=2, mlp_width=24),
    "text": dataclasses.replace(SMALL.text, token_types=1, position_offset=2),
    "pyramid_width": 4,
}


def example(config, size=(56, 68)):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((2, *size, 3), np.float32)
    inputs = (images, rng.integers(0, 50, (2, 9)), np.arange(9) < np.array([[9], [4]]))
    return randomised(jax.eval_shape(L3Seg(config).init, jax.random.key(0), *inputs)), inputs


def assert_matches_twin(config, size):
    model, (variables, inputs) = L3Seg(config), example(config, size)
    masks = (inputs[0][..., 0] > 0.5).astype(np.float32)
    trainable, frozen = partition(variables["params"], model.trainable_mask(variables["params"]))

    def loss(trainable, frozen):
        state = {**variables, "params": merge(trainable, frozen)}
        logits, _ = model.apply(state, *inputs, train=True, mutable="batch_stats")
        return dice_bce_loss(logits, masks), logits

    gradients, training_logits = jax.jit(jax.grad(loss, has_aux=True))(trainable, frozen)
    names = l3seg_names(config)
    gradients = names.to_torch(gradients)

    twin = twins.L3SegTwin.from_flax(config, variables)
    tensors = (torch.tensor(inputs[0]).permute(0, 3, 1, 2), *map(torch.tensor, inputs[1:]))
    errors = {"logits": relative_error(jax.jit(model.apply)(variables, *inputs), twin(*tensors).detach())}
    expected = twin.train()(*tensors)
    errors["training logits"] = relative_error(training_logits, expected.detach())
    twins.dice_bce_loss(expected, torch.tensor(masks)).backward()
    # The encoder's final norm is outside the path to the logits.
    theirs = {
        names.spelling(name): torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in twin.named_parameters()
        if p.requires_grad
    }
    assert gradients.keys() == theirs.keys()
    flat = [np.concatenate([np.ravel(side[name]) for name in theirs]) for side in (gradients, theirs)]
    errors["gradients"] = relative_error(*flat)
    print(errors)
    assert errors["logits"] < 1e-4 and errors["training logits"] < 1e-4 and errors["gradients"] < 1e-3


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param({"projection": "lora", **V1_WITH_BERT}, marks=pytest.mark.slow),
        pytest.param({"projection": "dense"}, marks=pytest.mark.slow),
        pytest.param({"projection": "frozen", "fusion": False}, marks=pytest.mark.slow),
        pytest.param(DINOV2_WITH_ROBERTA, marks=pytest.mark.slow),
    ],
    ids=["l3", "lora on V1 and BERT", "dense", "frozen without text", "l3 on DINOv2 and RoBERTa"],
)
def test_logits_and_gradients_match_the_twin(changes):
    assert_matches_twin(dataclasses.replace(SMALL, **changes), (56, 68))


@pytest.mark.parametrize(
    ("kind", "registers"), [("vit", 0), pytest.param("dinov2_with_registers", 2, marks=pytest.mark.slow)]
)
def test_a_model_on_a_vit_goes_to_pytorch_and_back(kind, registers):
    config = dataclasses.replace(SMALL, **DINOV2_WITH_ROBERTA, projection="lora")
    vision = dataclasses.replace(config.vision, kind=kind, registers=registers)
    architecture = Architecture("l3seg", dataclasses.replace(config, vision=vision), 32)
    variables = randomised(architecture.shapes)
    tensors = architecture.to_torch(variables)
    np.testing.assert_equal(architecture.names.to_variables(tensors, architecture.shapes, ""), variables)
    errors = {each.layer: each.error for each in verify_model(architecture, tensors, variables)}
    print(errors)
    assert {"vision/block_0", "pyramid/norm_0", "logits"} <= errors.keys() and max(errors.values()) < 1e-4


@pytest.mark.slow
def test_the_papers_model_matches_the_twin():
    assert_matches_twin(L3SegConfig(), (224, 224))


def test_a_prediction_depends_on_neither_padding_nor_the_batch():
    variables, (images, ids, mask) = example(SMALL)
    apply = jax.jit(L3Seg(SMALL).apply)
    alone = apply(variables, images[1:], ids[1:, :4])
    assert relative_error(apply(variables, images, ids, mask)[1:], alone) < 1e-5
    assert relative_error(apply(variables, images[1:], ids[:1, :4]), alone) > 1e-3


@pytest.mark.slow
def test_bfloat16_keeps_parameters_statistics_and_logits_in_float32():
    variables, inputs = example(SMALL)
    half = L3Seg(SMALL, jnp.bfloat16)
    shapes = jax.eval_shape(lambda: half.init_with_output(jax.random.key(0), *inputs, train=True))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} == {"float32"}
    error = relative_error(
        jax.jit(half.apply)(variables, *inputs), jax.jit(L3Seg(SMALL).apply)(variables, *inputs)
    )
    assert 1e-4 < error < 0.1


def test_it_works_under_vmap_over_seeds():
    _, inputs = example(SMALL)
    model, keys = L3Seg(SMALL), jax.random.split(jax.random.key(0), 3)
    assert jax.eval_shape(jax.vmap(lambda key: model.init_with_output(key, *inputs)[0]), keys).shape == (
        3,
        2,
        56,
        68,
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_direct_convolutions(platform):
    variables, inputs = example(SMALL)
    exported = jax.export.export(jax.jit(L3Seg(SMALL).apply), platforms=[platform])(variables, *inputs)
    assert exported.mlir_module().count("stablehlo.convolution") == 4
