"""Small architectures with random weights."""

import functools

import jax
import numpy as np

from medseg_nn import BertConfig
from tests.support import randomised
from vilmedsam_jax import Clip, ClipConfig, DecoderConfig, SamConfig, ViLMedSAM, ViLMedSAMConfig, VitConfig

# Windows of 3 do not divide the grid of 8, so they are padded as SAM's are.
SAM = SamConfig(
    image_size=32,
    patch=4,
    width=16,
    depth=2,
    heads=2,
    mlp_width=24,
    window=3,
    global_blocks=(1,),
    output_width=32,
)
MODEL = ViLMedSAMConfig(SAM, DecoderConfig(attention_width=8, heads=2, mlp_width=24), image_size=32, rank=2)
CLIP = ClipConfig(
    kind="openai",
    vision=VitConfig(image_size=32, patch=8, width=24, depth=3, heads=3, mlp_width=40, epsilon=1e-5),
    text=BertConfig(vocabulary=30, width=16, depth=2, heads=2, mlp_width=24, max_length=8, epsilon=1e-5),
    embedding_width=12,
    activation="quick_gelu",
)
IDS = np.array([[28, 5, 29, 29, 29], [28, 11, 17, 29, 0]])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def inputs(config, batch=2):
    maps = 255 * np.random.default_rng(1).random((batch, config.grid, config.grid), np.float32)
    return normal(batch, config.image_size, config.image_size, 3), maps


@functools.cache
def model_variables(config):
    return randomised(jax.eval_shape(ViLMedSAM(config).init, jax.random.key(0), *inputs(config)))


@functools.cache
def clip_variables(config=CLIP):
    return randomised(jax.eval_shape(Clip(config).init, jax.random.key(0), normal(1, 32, 32, 3), IDS))
