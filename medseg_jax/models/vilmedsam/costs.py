"""Simple-ViLMedSAM's sizes and arithmetic, CLIP's included, from shapes alone."""

from typing import Any

import jax
import numpy as np

from medseg_jax.models.cost import cost_summary, count_multiply_adds, variable_outline
from medseg_jax.models.model import Model
from medseg_jax.models.vilmedsam.architecture import CLIP, TINY_CLIP
from medseg_jax.models.vilmedsam.bottleneck import chosen_values, resolve_bottleneck
from medseg_nn.masks import Tree
from medseg_nn.parameters import variable_shapes
from vilmedsam_jax import Clip, m2ib


def outline(model: Model) -> tuple[Tree, Tree]:
    return variable_outline(model), _outline_clip(model)[1] if model.settings.prompter else {}


def measure(model: Model) -> dict[str, Any]:
    variables, example = variable_outline(model), jax.eval_shape(model.inputs, model.example_batch(1))
    sam = count_multiply_adds(
        lambda v, x: model.module.apply(v, x, method="encode_image"), variables, example[0]
    )
    parts = {"sam": sam, "decoder": count_multiply_adds(model.module.apply, variables, *example) - sam}
    params = dict(variables["params"])
    if model.settings.prompter:
        clip, params["clip"], inputs = _outline_clip(model)
        layer = resolve_bottleneck("", chosen_values(model.recipe, "", ()), clip.config.vision.depth).layer
        keys = jax.random.key(0)[None]
        parts["m2ib"] = count_multiply_adds(
            lambda v: m2ib(clip, v, *inputs, layer=layer, keys=keys), params["clip"]
        )
    return cost_summary(model, params, parts)


def _outline_clip(model: Model) -> tuple[Clip, Tree, tuple[Any, Any]]:
    """The module, the shapes of its variables, and an example of its inputs."""
    clip = Clip(CLIP.architecture(model.settings.clip) or TINY_CLIP)
    side = clip.config.vision.image_size
    inputs = np.zeros((1, side, side, 3), np.float32), np.zeros((1, 8), np.int32)
    return clip, variable_shapes(clip.init, *inputs), inputs
