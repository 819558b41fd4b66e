import jax
import numpy as np
import pytest
import torch
from monai import losses

import medseg_nn

RNG = np.random.default_rng(0)
LOGITS = np.float32(4 * RNG.standard_normal((3, 9, 7)))
MASKS = np.float32(RNG.random((3, 9, 7)) < [[[0]], [[0.3]], [[0.8]]])


@pytest.mark.parametrize(
    ("name", "options", "peer"),
    [
        ("dice_loss", {"squared": True}, losses.DiceLoss(sigmoid=True, squared_pred=True)),
        ("cross_entropy_loss", {}, torch.nn.BCEWithLogitsLoss()),
        ("focal_loss", {"gamma": 0.5}, losses.FocalLoss(gamma=0.5)),
        ("tversky_loss", {"alpha": 0.2, "beta": 0.9}, losses.TverskyLoss(sigmoid=True, alpha=0.2, beta=0.9)),
    ],
)
def test_a_loss_and_its_gradient_are_monais(name, options, peer):
    logits = torch.tensor(LOGITS, requires_grad=True)
    expected = peer(logits[:, None], torch.tensor(MASKS)[:, None])
    expected.backward()
    value, gradient = jax.jit(jax.value_and_grad(lambda x: getattr(medseg_nn, name)(x, MASKS, **options)))(
        LOGITS
    )
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-7, rtol=1e-4)
