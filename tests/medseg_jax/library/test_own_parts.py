"""A user's own loss, augmentation, optimiser, model and encoder."""

import functools
import json
import os
import subprocess
import sys

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import medseg_jax
import medseg_nn
from medseg_jax import UserError
from tests.medseg_jax.library.support import SCANS, Pixels, discs, lines, losses, train

ONE_STEP = {"train.max_steps": 1, "train.batch_size": 16, "train.weight_decay": 0}


def kernel_of(segmenter):
    return np.ravel(segmenter.variables["params"]["kernel"])


@pytest.fixture(scope="module")
def start():
    """The untrained model, with its logits and the masks of the one batch."""
    segmenter = medseg_jax.create("pixels", {"model.image_size": 32})
    (batch,) = segmenter.batches(SCANS, 16)
    return segmenter, segmenter.apply(segmenter.variables, batch).logits, batch.mask


def test_the_loss_is_the_weighted_sum_of_its_terms(start, tmp_path):
    medseg_jax.register_loss("brightness")(lambda logits, masks: logits * masks)
    weights = {
        "dice": 0.5,
        "cross_entropy": 0,
        "focal": 2,
        "focal_gamma": 1,
        "tversky": 3,
        "brightness": 0.25,
    }
    train(tmp_path, ONE_STEP | {"loss": weights})
    given = start[1:]
    expected = 0.5 * medseg_nn.dice_loss(*given) + 2 * medseg_nn.focal_loss(*given, gamma=1)
    expected += 3 * medseg_nn.tversky_loss(*given) + 0.25 * np.mean(given[0] * given[1])
    assert losses(tmp_path) == pytest.approx([float(expected)], rel=1e-5)


def test_passed_parts_take_effect_and_the_recipe_says_so(start, tmp_path):
    def brighten(key, batch):
        return batch.replace(image=batch.image + 300)

    def first_step(name, **parts):
        model = train(
            tmp_path / name, ONE_STEP, loss=lambda logits, _: logits.mean(), optimizer=optax.sgd(1.0), **parts
        )
        return kernel_of(start[0]) - kernel_of(model)

    difference = first_step("bright", augmentation=brighten) - first_step("plain")
    np.testing.assert_allclose(difference, 300 / 255 / np.array([0.229, 0.224, 0.225]), rtol=1e-4)
    with pytest.raises(UserError, match="Pass it again"):
        medseg_jax.train(tmp_path / "plain/config.yaml", SCANS, tmp_path / "again")


def test_an_own_optimiser_sees_each_parameter_by_its_path_and_resumes(start, tmp_path):
    @medseg_jax.register_optimizer("bias_only")
    def bias_only(schedule):
        adam = optax.adam(schedule, mu_dtype=jnp.bfloat16)
        return optax.partition({"on": adam, "off": optax.set_to_zero()}, {"bias": "on", "kernel": "off"})

    for _ in range(2):
        segmenter = train(tmp_path, {"train.optimizer": "bias_only"})
    assert (kernel_of(segmenter) == kernel_of(start[0])).all() and segmenter.variables["params"]["bias"] != 0


def test_gradients_are_clipped(start, tmp_path):
    trained = train(tmp_path, ONE_STEP | {"train.clip_gradient_norm": 0.01}, optimizer=optax.sgd(1.0))
    step = jax.tree.map(np.subtract, trained.variables, start[0].variables)
    assert optax.tree.norm(step) == pytest.approx(0.01, rel=1e-3)
    assert lines(tmp_path / "history.jsonl")[0]["gradient_norm"] > 0.1


def test_dropout_has_new_draws_at_each_step_and_auxiliary_terms_are_added(tmp_path):
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            kept = nn.remat(nn.Dropout)(0.5, deterministic=not train)(jnp.ones(1000))
            self.sow("losses", "kept", kept @ jnp.linspace(0, 1e-3, 1000))
            return nn.Dense(1)(x)

    class NoisyModel(medseg_jax.Model):
        def make_module(self):
            return Noisy()

    settings = {"train.micro_batch_size": 4}
    train(tmp_path / "noisy", settings, NoisyModel, loss=lambda logits, _: 0 * logits + 1)
    history = lines(tmp_path / "noisy/history.jsonl")
    terms = np.array([line["auxiliary/kept"] for line in history])
    assert len(set(terms)) == 6 and np.allclose(terms, 0.5, atol=0.1)
    np.testing.assert_allclose(losses(tmp_path / "noisy"), 1 + terms, rtol=1e-6)


def test_a_model_of_ones_own_can_read_text(tmp_path):
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, images, text, text_mask):
            return nn.Dense(1)(images * text[:, None])

    class GatedModel(medseg_jax.Model):
        def make_module(self):
            return Gated()

        def encode_text(self, prompts):
            signs = np.float32([1 if prompt == "disc" else -1 for prompt in prompts])
            return signs[:, None, None], np.ones((len(prompts), 1), bool)

    scans = SCANS + [scan | {"mask": ~scan["mask"], "text": "around"} for scan in SCANS]
    scores = medseg_jax.evaluate(
        train(tmp_path, {"train.epochs": 6}, GatedModel, scans), scans, controls=True
    )
    assert scores["dice_mean"] > 0.85 > 0.6 > scores["controls"]["empty"]["dice_mean"]


def test_a_model_of_ones_own_keeps_its_frozen_pretrained_weights(tmp_path):
    class Pretrained(Pixels):
        def pretrained(self):
            return {"params": {"kernel": np.ones((3, 1), np.float32)}}

        def trainable_mask(self, params):
            return {"kernel": False, "bias": True}

    train(tmp_path, ONE_STEP, Pretrained, optimizer=functools.partial(optax.adamw, weight_decay=0.5))
    params = medseg_jax.load(tmp_path).variables["params"]
    assert (params["kernel"] == 1).all() and params["bias"] != 0


def test_a_module_whose_logits_would_broadcast_is_refused(tmp_path):
    class TwoClasses(medseg_jax.Model):
        def make_module(self):
            return nn.Dense(2)

    with pytest.raises(UserError, match=r"logits of shape \(8, 32, 32\)"):
        train(tmp_path, recipe=TwoClasses)


PLUGIN = """
import flax.linen as nn, medseg_jax

@medseg_jax.register_model("plugged")
class Plugged(medseg_jax.Model):
    def make_module(self):
        return nn.Dense(1)
"""


@pytest.mark.slow
def test_the_command_takes_plugins_and_a_saved_model_imports_nothing(medseg, phantoms, tmp_path, monkeypatch):
    (tmp_path / "my_parts.py").write_text(PLUGIN)
    command = [
        "train",
        "plugged",
        "--data",
        phantoms,
        "--out",
        tmp_path / "run",
        "--set=train.epochs=1",
        "--set=model.image_size=32",
    ]
    plugins = {"MEDSEG_PLUGINS": str(tmp_path / "my_parts.py")}
    subprocess.run([sys.executable, "-m", "medseg_jax", *command], env=os.environ | plugins, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert "register_model" in medseg("eval", tmp_path / "run", "--data", phantoms, fails=True)
    monkeypatch.setenv(*plugins.popitem())
    assert "Model:" in medseg(*command)  # Another process finds the same hash of its code.
    assert json.loads(medseg("info", "plugged", "--json"))["trainable_parameters"] == 4
    assert "cannot be exported" in medseg(
        "export", tmp_path / "run", "--to=pytorch", "--out", tmp_path / "x", fails=True
    )


@pytest.mark.parametrize(
    ("key", "config", "fits"),
    [
        ("vision", {"model_type": "resnet"}, "dinov2, dinov2_with_registers, swin, swinv2, vit."),
        ("text", {"model_type": "gpt2"}, "bert, distilbert, roberta, xlm-roberta."),
        ("text", {"model_type": "vit"}, "bert, distilbert, roberta, xlm-roberta."),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused_before_any_weights_download(
    key, config, fits, tmp_path, monkeypatch
):
    def download(name, revision, allow_patterns):
        assert name == "someone/misfit" and not any("model" in pattern for pattern in allow_patterns)
        return str(tmp_path)

    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    with pytest.raises(UserError, match=f"model.{key} cannot be someone/misfit") as error:
        medseg_jax.create("l3seg", {f"model.{key}": "someone/misfit"})
    assert str(error.value).endswith(fits)


@pytest.mark.slow
def test_an_encoder_of_ones_own_trains_its_adapters_and_is_checked_on_loading(tmp_path):
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=True)(nn.Conv(8, (2, 2), 2)(x))
            return [x, nn.Dense(8, name="mix")(x[:, ::2, ::2])]

    key = jax.random.key(0)
    variables = jax.tree.map(lambda x: x + 0.1, Encoder().init(key, jnp.ones((1, 32, 32, 3))))
    module, variables = medseg_nn.add_adapters(Encoder(), variables, ["mix"], rank=2, key=key)
    medseg_jax.register_encoder("small", module, variables)
    trained = train(tmp_path, {"model.vision": "small", "train.learning_rate": 0.01}, "l3seg-tiny")
    loaded = medseg_jax.load(tmp_path)
    np.testing.assert_allclose(
        loaded.logits(SCANS[0]["image"], "disc"), trained.logits(SCANS[0]["image"], "disc"), atol=1e-5
    )
    after = {name: tree["vision"] for name, tree in loaded.variables.items()}
    assert after["params"]["mix"].pop("l3")["b_beta"].any()
    jax.tree.map(np.testing.assert_array_equal, medseg_nn.merge(variables, after), variables)

    medseg_jax.register_encoder("small", module, jax.tree.map(lambda x: 2 * x, variables))
    with pytest.raises(UserError, match="does not have the weights"):
        medseg_jax.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["l3seg-tiny", "vilmedsam-tiny"])
def test_the_papers_models_take_every_common_setting(recipe, tmp_path):
    settings = {
        "model": {"dropout": 0.2, "stochastic_depth": 0.5},
        "augment": {"rotation": 20, "scale": 0.1, "flip_horizontal": 0.5, "gamma": 0.2, "noise": 0.05},
        "train": {"max_steps": 2, "learning_rate": 1e-3, "clip_gradient_norm": 1.0},
        "data.validation_fraction": 0,
    }
    segmenter = train(tmp_path, settings | {"model.remat": True}, recipe, discs(8))
    config, batch = segmenter.module.config, next(segmenter.batches(discs(8), 4))
    assert (config.dropout, config.stochastic_depth, config.remat) == (0.2, 0.5, True)
    apply = jax.jit(functools.partial(segmenter.apply, train=True))
    first, again, other = (apply(segmenter.variables, batch, key=jax.random.key(n)).logits for n in (0, 0, 1))
    assert (first == again).all() and (first != other).any() and len(losses(tmp_path)) == 2


@pytest.mark.real_weights
def test_l3seg_trains_on_dinov2_and_roberta(tmp_path):
    encoders = {"model.vision": "facebook/dinov2-small", "model.text": "FacebookAI/roberta-base"}
    train(tmp_path, encoders | {"train.learning_rate": 1e-3, "train.epochs": 20}, "l3seg")
    assert medseg_jax.evaluate(tmp_path, SCANS)["dice_mean"] > 0.8
