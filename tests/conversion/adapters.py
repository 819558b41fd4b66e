"""Adapters on both sides of a comparison."""

import jax
import numpy as np
import torch
from torch import nn

from conversion.families import FAMILIES
from conversion.twins.layers import AdaptedLinear
from medseg_nn import Adapter, merge
from tests.support import randomised


def add_adapters(module, variables, reference):
    """Gives both sides the same random, non-zero L³ factors."""
    adapter = Adapter("l3", 8)
    module = module.clone(adapter=adapter)
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    adapted = merge(randomised(shapes), variables)
    for name, layer in list(reference.named_modules()):
        if isinstance(layer, nn.Linear) and "position_bias" not in name and "pooler" not in name:
            reference.set_submodule(
                name, AdaptedLinear(layer.in_features, layer.out_features, adapter, layer)
            )
    # The reference keeps its own base weights, so a fault in our loader cannot reach it.
    names = FAMILIES[reference.config.model_type].names
    tensors = names.to_torch(adapted["params"])
    for name, parameter in reference.named_parameters():
        if ".l3." in name:
            parameter.data = torch.tensor(tensors[names.spelling(name)])
    return module, adapted
