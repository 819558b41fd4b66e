import jax
import numpy as np
import pytest
import torch
from monai.networks.blocks import UnetrUpBlock

from conversion.families.l3seg import UP_BLOCK
from conversion.twins.encoders import load_tensors
from l3seg_jax import UpBlock
from medseg_nn import merge
from tests.support import randomised, relative_error


@pytest.mark.parametrize("train", [False, True])
def test_the_up_block_matches_monai(train):
    rng = np.random.default_rng(0)
    x, skip = rng.standard_normal((2, 3, 5, 16), np.float32), rng.standard_normal((2, 6, 10, 8), np.float32)
    variables = randomised(jax.eval_shape(UpBlock().init, jax.random.key(0), x, skip))
    reference = UnetrUpBlock(2, 16, 8, kernel_size=3, upsample_kernel_size=2, norm_name="batch").train(train)
    load_tensors(reference, UP_BLOCK.to_torch(merge(*variables.values())), UP_BLOCK)

    with torch.no_grad():
        expected = reference(*(torch.tensor(array).permute(0, 3, 1, 2) for array in (x, skip)))
    actual, state = jax.jit(lambda v: UpBlock().apply(v, x, skip, train=train, mutable="batch_stats"))(
        variables
    )
    error = relative_error(actual, expected.permute(0, 2, 3, 1))
    print(f"relative error {error:.1e}")
    assert error < 1e-4
    for name, statistic in UP_BLOCK.to_torch(state["batch_stats"]).items():
        assert relative_error(statistic, reference.state_dict()[name]) < 1e-4
