"""The application's models at full size, with random weights or with shapes alone. Nothing is downloaded."""

import jax
import jax.numpy as jnp
import numpy as np

from medseg_jax.config.recipes import override
from medseg_jax.models.cost import count_multiply_adds
from medseg_jax.models.l3seg.prompt_encoder import PromptEncoder
from medseg_jax.models.model import Machine
from medseg_jax.models.registry import outline_model, this_machine
from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_jax.training.objective import weighted_loss
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.trainer import Trainer, split_variables
from medseg_nn import Bert, merge
from medseg_nn.parameters import variable_shapes

# A learning rate that costs the same work, and leaves several peers one set of weights to share.
_STILL = 1e-12


def as_the_command_builds(recipe, fill):
    """Fitted to this machine, with the kernels that win their trials here."""
    return with_weights(recipe, this_machine(recipe), fill)


def with_weights(recipe, machine, fill):
    """`fill` turns shapes into weights."""
    model, _ = outline_model(recipe, machine)
    model.variables = fill(model.variables)
    if recipe.model.family != "l3seg":
        return model
    bert = Bert(model.module.config.text, model.dtype)
    params = fill(variable_shapes(bert.init, np.zeros((1, 1), np.int32)))["params"]
    tokenizer = PromptTokenizer(None, bert.config.vocabulary, bert.config.max_length)
    model.prompts = PromptEncoder(bert, params, tokenizer)
    return model


def describe_kernels(model):
    backend = model.module.backend
    return backend if isinstance(backend, str) else ", ".join(map(" ".join, backend.items()))


def imagined_machine(backend="portable", device_count=1, gigabytes=60):
    """One that computes in bfloat16, and takes `backend` without a trial."""
    return Machine(np.dtype(jnp.bfloat16), device_count, gigabytes * 10**9, lambda *_: backend)


def countable(recipe):
    """The model as shapes and a batch, with direct convolutions, no kernels and no rematerialised blocks."""
    model, _ = outline_model(override(recipe, {"model.remat": False}), imagined_machine())
    return model, model.example_batch(recipe.train.batch_size)


def random_weights(shapes):
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1].key in ("scale", "var", "alpha"):
            return np.ones(leaf.shape, np.float32)
        return rng.standard_normal(leaf.shape, np.float32) * np.float32(0.02)

    return jax.tree.map_with_path(draw, shapes)


def inference_costs(recipe):
    """The multiply-adds of the encoder and of the decoder."""
    model, batch = countable(recipe)
    features = jax.eval_shape(model.encode, model.variables, batch)
    decoder = count_multiply_adds(model.decode, model.variables, features, batch)
    return count_multiply_adds(model.encode, model.variables, batch), decoder


def step_cost(recipe):
    """The multiply-adds of a training step."""
    model, batch = countable(recipe)
    trainable, statistics, frozen = jax.eval_shape(lambda v: split_variables(v, model), model.variables)

    def loss(trainable, statistics, frozen, batch):
        variables = {"params": merge(frozen, trainable), "batch_stats": statistics}
        return weighted_loss(recipe, {}, model.apply(variables, batch, train=True).logits, batch.mask)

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
