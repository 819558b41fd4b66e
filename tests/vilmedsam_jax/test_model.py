import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax.traverse_util import flatten_dict

from conversion.families.vilmedsam import TWIN
from conversion.twins import l3seg as twin_losses
from conversion.twins.vilmedsam import ViLMedSAMTwin
from medseg_nn import dice_bce_loss, merge, partition
from tests.support import relative_error
from tests.vilmedsam_jax.tiny import MODEL, inputs, model_variables
from vilmedsam_jax import SAM_VIT_B, ViLMedSAM, ViLMedSAMConfig

# 18 × 18 tokens exceed one block of queries and do not fill two.
SEVERAL_BLOCKS = dataclasses.replace(MODEL, image_size=72)


@functools.partial(jax.jit, static_argnames=("config", "dtype"))
def predict(config, variables, images, maps, dtype=jnp.float32):
    return ViLMedSAM(config, dtype).apply(variables, images, maps)


@functools.partial(jax.jit, static_argnames="config")
def train(config, variables, images, maps, masks):
    """The loss, the new batch statistics and the gradients."""
    model = ViLMedSAM(config)
    trainable, frozen = partition(variables["params"], model.trainable_mask(variables["params"]))

    def loss(trainable):
        whole = variables | {"params": merge(frozen, trainable)}
        logits, updated = model.apply(whole, images, maps, train=True, mutable="batch_stats")
        return dice_bce_loss(logits, masks, squared=True), updated["batch_stats"]

    (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(trainable)
    return value, statistics, gradients


def channel_first(images):
    return torch.tensor(images).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    "change",
    [{}, {"image_size": 16}, {"rank": 0, "prompter": False}, {"interaction": False}],
    ids=["whole", "smaller", "no-lora-or-prompter", "no-interaction"],
)
def test_logits_match_the_twin(change):
    config = dataclasses.replace(MODEL, **change)
    variables, (images, maps) = model_variables(config), inputs(config)
    with torch.no_grad():
        expected = ViLMedSAMTwin.from_flax(config, variables)(channel_first(images), torch.tensor(maps))
    assert relative_error(predict(config, variables, images, maps), expected) < 1e-4


@pytest.mark.parametrize(
    "config", [MODEL, dataclasses.replace(SEVERAL_BLOCKS, remat=True)], ids=["plain", "remat"]
)
def test_a_batch_trains_as_the_twin_does_on_one_image_after_another(config):
    variables, (images, maps) = model_variables(config), inputs(config)
    masks = (images[..., 0] > 0.5).astype(np.float32)
    loss, statistics, gradients = train(config, variables, images, maps, masks)

    twin, expected_loss = ViLMedSAMTwin.from_flax(config, variables).train(), 0
    for one in (slice(0, 1), slice(1, 2)):
        logits = twin(channel_first(images[one]), torch.tensor(maps[one]))
        share = twin_losses.dice_bce_loss(logits, torch.tensor(masks[one]), squared=True) / 2
        share.backward()
        expected_loss += share.item()

    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name, statistic in TWIN.to_torch(statistics).items():
        assert relative_error(statistic, twin.get_buffer(name)) < 1e-4, name
    ours = TWIN.to_torch(gradients)
    theirs = {name: p.grad for name, p in twin.named_parameters() if p.requires_grad}
    assert ours.keys() == theirs.keys()
    for name, gradient in ours.items():
        if name.endswith("k_proj.bias"):  # It shifts all of a query's scores alike, so it has no gradient.
            assert np.abs(gradient).max() < 1e-7
        else:
            assert relative_error(gradient, theirs[name]) < 1e-3, name


def test_an_image_is_not_affected_by_the_rest_of_its_batch():
    variables, (images, maps) = model_variables(MODEL), inputs(MODEL)
    beside_noise = predict(MODEL, variables, images, maps)
    images[1] = -2
    assert relative_error(predict(MODEL, variables, images, maps)[0], beside_noise[0]) < 1e-6


def test_black_images_with_blank_maps_and_empty_masks_train():
    images, maps = inputs(MODEL)
    result = train(MODEL, model_variables(MODEL), 0 * images - 2, 0 * maps, 0 * images[..., 0])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    assert np.abs(result[2]["decoder"]["upscaling_1"]["head"]["bias"]).min() > 0


def test_bfloat16_gives_float32_logits_near_those_of_float32():
    arguments = MODEL, model_variables(MODEL), *inputs(MODEL)
    logits = predict(*arguments, dtype=jnp.bfloat16)
    assert logits.dtype == jnp.float32
    assert 1e-4 < relative_error(logits, predict(*arguments)) < 0.1


def test_one_encoding_serves_several_maps_under_vmap():
    model, variables, (images, maps) = ViLMedSAM(MODEL), model_variables(MODEL), inputs(MODEL)

    @jax.jit
    def for_each_map(image, maps):
        features = model.apply(variables, image[None], method="encode_image")
        return jax.vmap(lambda one: model.apply(variables, features, one[None], method="decode")[0])(maps)

    logits = for_each_map(images[0], maps)
    assert relative_error(logits, predict(MODEL, variables, images[[0, 0]], maps)) < 1e-4
    assert relative_error(logits[0], logits[1]) > 1e-2


def test_the_decoder_and_the_factors_are_all_that_trains():
    config = ViLMedSAMConfig(SAM_VIT_B)
    model = ViLMedSAM(config)
    params = jax.eval_shape(model.init, jax.random.key(0), *inputs(config, 1))["params"]
    trainable, _ = partition(params, model.trainable_mask(params))
    sizes = {name: sum(leaf.size for leaf in jax.tree.leaves(tree)) for name, tree in trainable.items()}
    assert sizes == {"decoder": 3_267_522, "sam": 12 * 2 * 2 * 4 * 768}
    assert {path[2] for path in flatten_dict(trainable["sam"])} == {"query", "value"}


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_training_never_holds_a_matrix_of_all_pairs_of_tokens(platform):
    config = dataclasses.replace(MODEL, image_size=128)
    images, maps = inputs(config, 1)
    traced = train.trace(config, model_variables(config), images, maps, images[..., 0])
    shapes = set(re.findall(r"tensor<([\dx]+)xf32>", traced.lower(lowering_platforms=(platform,)).as_text()))
    assert any(shape.endswith("256x1024") for shape in shapes)
    assert not [s for s in shapes if s.endswith("1024x1024") or re.search(r"(^|x)4x(\d+x)*256x1024$", s)]


@pytest.mark.slow
def test_rematerialisation_saves_memory():
    def temporaries(remat):
        sam = dataclasses.replace(MODEL.sam, depth=12, window=14, width=64, mlp_width=256, global_blocks=())
        config = dataclasses.replace(MODEL, sam=sam, image_size=112, remat=remat, interaction=False)
        images, maps = inputs(config, 1)
        compiled = train.lower(config, model_variables(config), images, maps, images[..., 0]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(remat=True) < 0.5 * temporaries(remat=False)


def test_configurations_are_plain_data():
    assert json.loads(json.dumps(dataclasses.asdict(MODEL)))["sam"]["global_blocks"] == [1]


def test_mistaken_inputs_are_explained():
    variables, (images, maps) = model_variables(MODEL), inputs(MODEL)
    with pytest.raises(ValueError, match="attribution map"):
        predict(MODEL, variables, images, None)
    with pytest.raises(AssertionError, match="one value for each patch"):
        predict(MODEL, variables, images, maps[:, :4])
    with pytest.raises(AssertionError, match="channel-last"):
        predict(MODEL, variables, images.transpose(0, 3, 1, 2), maps)
    with pytest.raises(ValueError, match="multiple of 16"):
        ViLMedSAMConfig(image_size=1000)
