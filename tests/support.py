"""Helpers that many tests share."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared(relative_path):
    """A path in the reference material beside the checkout; skips the test where that is absent."""
    path = SHARED / relative_path
    if not path.exists():
        pytest.skip(f"needs the reference material at ../shared/{relative_path}")
    return path


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def randomised(tree, seed=0):
    """Random non-zero float32 values in the shapes of `tree`, scaled to keep activations near 1."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        name, noise = path[-1].key, rng.standard_normal(leaf.shape, np.float32)
        if name in ("scale", "var", "alpha"):
            values = np.exp(0.2 * noise)
        elif name == "logit_scale":
            values = np.log(10) + 0.2 * noise
        elif name in ("b", "b_gamma", "b_beta") or len(leaf.shape) < 2:
            values = 0.1 * noise
        else:
            values = noise / np.sqrt(np.prod(leaf.shape[:-1]))
        return np.asarray(values, np.float32)

    return jax.tree.map_with_path(draw, tree)


def pretend_gpu(monkeypatch, capability):
    """Lets JAX's own cuDNN code check shapes and lower as it would beside a card of this capability."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda needed: float(capability) >= float(needed))


def draw_without_compiling(monkeypatch):
    """Gives new models `randomised` weights, which spares compiling their initialisers."""

    def draw(init, seed):
        shapes = unflatten_dict(jax.eval_shape(init, jax.random.key(0)))
        return flatten_dict(randomised(shapes, seed))

    monkeypatch.setattr("medseg_jax.models.initial.run_initialisers", draw)


def value_and_gradients(function, inputs):
    """The result, and the gradient of every input for a cotangent that varies, as a flat list."""

    @jax.jit
    def both(*inputs):
        value, pull_back = jax.vjp(function, *inputs)
        return value, pull_back(
            jax.numpy.cos(jax.numpy.arange(value.size)).reshape(value.shape).astype(value.dtype)
        )

    return jax.tree.leaves(both(*inputs))
