"""The frozen encoders that run outside the step follow `model.precision` too."""

import re

import jax
import numpy as np
import pytest

from medseg_jax.models.registry import build_model, load_recipe
from medseg_jax.models.vilmedsam.attributor import Attributor

SQUARE = np.zeros((224, 224, 3), np.uint8)


def text_features(precision):
    encoder = build_model(load_recipe("l3seg-tiny", {"model.precision": precision})).prompts
    words = encoder.params["words"]["embedding"][np.zeros((1, 8), int)]
    return lambda: encoder._apply(encoder._layers_on_device, words, np.ones((1, 8), bool))


def m2ib(precision):
    attributor = Attributor(load_recipe("vilmedsam-tiny", {"model.precision": precision}))
    bottleneck = attributor.bottleneck("lung")
    return lambda: attributor._m2ib(SQUARE, "lung", bottleneck)


def rollout(precision):
    attributor = Attributor(load_recipe("vilmedsam-tiny", {"model.precision": precision}))
    attributor.prepare_prompts(["lung"])
    return lambda: attributor._rollout(SQUARE)


@pytest.mark.parametrize("work", [text_features, m2ib, rollout])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_float32_asks_for_exact_products(work, precision):
    function = work(precision)
    with jax.default_matmul_precision(None):  # The tests' own default would hide it.
        text = jax.jit(function).trace().lower(lowering_platforms=("cuda",)).as_text()
    exact = ["HIGHEST" in line for line in re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)]
    assert len(exact) > 4 and all(exact) == (precision == "float32")
