"""A model's training state on the device mesh, and the compiled step that advances it."""

import functools

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from medseg_jax import devices
from medseg_jax.models.protocol import Batch, Model
from medseg_jax.settings import TrainSettings
from medseg_jax.training.step import TrainState, train_step
from medseg_nn.masks import Tree, merge, partition


def make_optimizer(settings: TrainSettings, steps: int) -> optax.GradientTransformation:
    """AdamW, with a rate that falls along a cosine over all `steps`."""
    floor = min(settings.final_learning_rate / settings.learning_rate, 1)
    schedule = optax.cosine_decay_schedule(settings.learning_rate, steps, floor)
    return optax.adamw(schedule, weight_decay=settings.weight_decay)


class Trainer:
    def __init__(self, model: Model, optimizer: optax.GradientTransformation, seed: int, mesh: Mesh) -> None:
        def loss_function(variables: Tree, batch: Batch, key: jax.Array) -> tuple[jax.Array, Tree]:
            batch = model.augment(key, batch)
            logits, batch_stats = model.forward(variables, batch, True)
            return model.loss(logits, batch), batch_stats

        replicated = NamedSharding(mesh, PartitionSpec())
        trainable, frozen = partition(model.variables["params"], model.trainable_mask())
        create = jax.jit(functools.partial(TrainState.create, optimizer=optimizer), out_shardings=replicated)
        step = functools.partial(train_step, loss_function, optimizer)

        self.mesh = mesh
        self.state: TrainState = create(trainable, model.variables["batch_stats"])
        self.frozen, self._key = devices.replicate((frozen, jax.random.key(seed)), mesh)
        self._step = jax.jit(step, donate_argnums=0, out_shardings=replicated)

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """Start a step and return its metrics, without waiting for them."""
        batch = devices.split_batch(batch, self.mesh)
        self.state, metrics = self._step(self.state, self.frozen, batch, self._key)
        return metrics

    def trained(self) -> Tree:
        return {"params": self.state.params, "batch_stats": self.state.batch_stats}

    def variables(self) -> Tree:
        """Valid until the next step, which takes over their memory."""
        return merge({"params": self.frozen}, self.trained())
