"""L³Seg on an image encoder of the user's own."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from l3seg_jax import L3Seg, L3SegConfig, Swin, SwinConfig
from medseg_nn import BertConfig, L3Dense, merge, partition
from tests.support import randomised

CONFIG = L3SegConfig(text=BertConfig(9, 8, 1, 1, 8), rank=2, pyramid_width=2)
INPUTS = np.random.default_rng(0).standard_normal((2, 22, 20, 3), np.float32), np.ones((2, 3), int)


class ConvNet(nn.Module):
    """Its pooling rounds odd sizes down, and its widths do not double."""

    stem: nn.Module
    use_running_average: bool = True

    @nn.compact
    def __call__(self, images):
        fine = nn.BatchNorm(self.use_running_average)(self.stem(images))
        return [fine, L3Dense(7, rank=2, name="mix")(nn.avg_pool(fine, (2, 2), (2, 2)))]


class Returning(nn.Module):
    function: Callable

    def __call__(self, images):
        return self.function(images)


class NeedsMode(nn.Module):
    def __call__(self, images, train):
        return images


def conv_net(**options):
    return ConvNet(nn.Conv(5, (2, 2), 2), **options)


def shapes_with(encoder, config=CONFIG):
    return jax.eval_shape(L3Seg(config, encoder=encoder).init, jax.random.key(0), *INPUTS)


def trainable_paths(encoder, config=CONFIG):
    mask = L3Seg(config, encoder=encoder).trainable_mask(shapes_with(encoder, config)["params"])
    return {path for path, trains in flatten_dict(mask, sep="/").items() if trains}


def test_its_adapters_train_and_its_statistics_stay_fixed():
    model, variables = L3Seg(CONFIG, encoder=conv_net()), randomised(shapes_with(conv_net()))
    alone = jax.eval_shape(conv_net().init, jax.random.key(0), INPUTS[0])
    assert {name: tree["vision"] for name, tree in shapes_with(conv_net()).items()} == alone
    assert set(variables["params"]) == {"vision", "text", "decoder"}
    trainable, frozen = partition(variables["params"], model.trainable_mask(variables["params"]))

    def loss(trainable):
        whole = variables | {"params": merge(trainable, frozen)}
        logits, state = model.apply(whole, *INPUTS, train=True, mutable="batch_stats")
        assert logits.shape == (2, 22, 20)
        return jnp.square(logits).mean(), state["batch_stats"]

    gradients, statistics = jax.jit(jax.grad(loss, has_aux=True))(trainable)
    assert {path[:2] for path in flatten_dict(gradients["vision"])} == {("mix", "l3")}
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients["vision"]))
    jax.tree.map(np.testing.assert_array_equal, statistics["vision"], variables["batch_stats"]["vision"])


def test_one_map_goes_through_a_pyramid_that_trains():
    patches = nn.Conv(6, (4, 4), 4)
    assert {path.split("/")[0] for path in trainable_paths(patches)} == {"pyramid", "decoder"}
    assert "vision/kernel" in trainable_paths(patches, dataclasses.replace(CONFIG, projection="dense"))
    assert "pyramid" in shapes_with(Returning(lambda x: [x[:, ::4, ::4]]))["params"]


@pytest.mark.slow
def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[2] / "docs/l3seg.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", manual.partition("# Your own encoder")[2], re.S)[1], scope := {})
    assert set(scope["variables"]["params"]) == {"vision", "decoder"}


def test_a_swin_fits_as_it_is():
    swin = SwinConfig(width=4, depths=(1, 1), heads=(1, 1))
    built_in = shapes_with(None, dataclasses.replace(CONFIG, vision=swin))
    assert shapes_with(Swin(swin, CONFIG.adapter)) == built_in


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (Returning(lambda x: x.reshape(2, -1, 3)), r"must return a feature map .* returned \(2, 440, 3\)"),
        (Returning(lambda x: {"fine": x}), "must return a feature map"),
        (Returning(lambda x: []), "must return a feature map"),
        (Returning(lambda x: [x[:, ::2, ::2], x]), "finest first"),
        (Returning(lambda x: [x, x[:, ::4, ::4]]), "half the size"),
        (NeedsMode(), "images alone .*'train'"),
        (ConvNet, "instance of a Linen module"),
    ],
)
def test_a_misfit_is_explained(encoder, message):
    with pytest.raises(ValueError, match=message):
        shapes_with(encoder)


@pytest.mark.parametrize("mutable", [False, "batch_stats"])
def test_statistics_that_would_move_are_refused(mutable):
    model = L3Seg(CONFIG, encoder=conv_net(use_running_average=False))
    with pytest.raises(ValueError, match="use_running_average=True"):
        jax.eval_shape(lambda v: model.apply(v, *INPUTS, mutable=mutable), shapes_with(conv_net()))


def test_stochastic_depth_is_not_silently_ignored():
    with pytest.raises(ValueError, match="stochastic_depth"):
        shapes_with(conv_net(), dataclasses.replace(CONFIG, stochastic_depth=0.1))
