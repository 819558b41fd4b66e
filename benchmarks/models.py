"""The application's models at full size, with random weights or with shapes alone. Nothing is downloaded."""

import jax
import jax.numpy as jnp
import numpy as np

from l3seg_jax import L3Seg, L3SegConfig
from medseg_jax.models.attributor import Attributor
from medseg_jax.models.cost import count_multiply_adds
from medseg_jax.models.l3seg import L3SegModel
from medseg_jax.models.vilmedsam import SAM_NAMES, ViLMedSAMModel, fit_to_memory
from medseg_jax.recipes import override
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.trainer import Trainer, split_variables
from medseg_nn import merge
from vilmedsam_jax import ViLMedSAM

NORMALISATION = {"mean": [0.5] * 3, "std": [0.25] * 3}
PROMPT_TOKENS = 32
# A learning rate that costs the same work, and leaves several peers one set of weights to share.
_STILL = 1e-12


def l3seg(recipe, dtype, fill=lambda shapes: shapes):
    """Its variables include the text encoder's, and it has no prompt encoder yet."""
    module = L3Seg(L3SegConfig(remat=recipe.model.remat), dtype)
    example = np.zeros((1, 32, 32, 3), np.float32), np.zeros((1, 1), np.int32)
    variables = fill(jax.eval_shape(module.init, jax.random.key(0), *example))
    return L3SegModel(module, recipe.model, variables, None, NORMALISATION, {})


def vilmedsam(recipe, dtype, backend, fill=lambda shapes: shapes):
    (sam,) = (config for config, name in SAM_NAMES.items() if name == recipe.model.sam)
    config = fit_to_memory(recipe, sam, np.dtype(dtype))
    example = np.zeros((1, config.image_size, config.image_size, 3)), np.zeros((1, config.grid, config.grid))
    variables = fill(jax.eval_shape(ViLMedSAM(config).init, jax.random.key(0), *example))
    return ViLMedSAMModel(ViLMedSAM(config, dtype, backend), recipe.model, variables, Attributor(recipe), {})


def abstract(recipe, dtype, backend="portable"):
    """The recipe's model and a training batch, both as shapes."""
    rows, size = recipe.train.batch_size, recipe.model.image_size
    batch = {"mask": ((size, size), np.uint8)}
    if recipe.model.family == "l3seg":
        model = l3seg(recipe, dtype)
        del model.variables["params"]["text"]
        text = (PROMPT_TOKENS, model.module.config.text.width)
        batch |= {"image": ((size, size, 3), np.uint8), "text": (text, dtype), "text_mask": (text[:1], bool)}
    else:
        model = vilmedsam(recipe, dtype, backend)
        batch |= {"image": ((size, size, 4), np.uint8), "map": ((model.module.config.grid,) * 2, np.float32)}
    return model, {name: jax.ShapeDtypeStruct((rows, *shape), kind) for name, (shape, kind) in batch.items()}


def random_weights(shapes):
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1].key in ("scale", "var", "alpha"):
            return np.ones(leaf.shape, np.float32)
        return rng.standard_normal(leaf.shape, np.float32) * np.float32(0.02)

    return jax.tree.map_with_path(draw, shapes)


def step_cost(recipe):
    """The multiply-adds of a training step with direct convolutions, leaving out rematerialised blocks."""
    model, batch = abstract(override(recipe, {"model.remat": False}), jnp.bfloat16)
    trainable, statistics, frozen = jax.eval_shape(lambda v: split_variables(v, model), model.variables)

    def loss(trainable, statistics, frozen, batch):
        variables = {"params": merge(frozen, trainable), "batch_stats": statistics}
        return model.loss(model.decode(variables, model.encode(variables, batch), batch, True)[0], batch)

    return count_multiply_adds(jax.grad(loss), trainable, statistics, frozen, batch)


def trainer(model, recipe, mesh):
    rates = {"train.learning_rate": _STILL, "train.adapter_learning_rate": None}
    return Trainer(model, make_optimizer(override(recipe, rates).train, 1000, 100), 0, mesh)


def peer_step(twin, masks, device, squared):
    """A training step on the logits that its argument gives."""
    import torch

    from conversion.twins.l3seg import dice_bce_loss

    optimizer = torch.optim.AdamW([p for p in twin.parameters() if p.requires_grad], _STILL, fused=True)

    def step(logits):
        optimizer.zero_grad()
        loss = dice_bce_loss(logits(), torch.from_numpy(masks).to(device).float(), squared=squared)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
