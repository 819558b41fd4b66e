"""A model's training state on the device mesh, and the compiled step that advances it."""

import functools

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from medseg_jax import allocator, devices
from medseg_jax.errors import UserError
from medseg_jax.models.protocol import Batch, Model
from medseg_jax.settings import TrainSettings
from medseg_jax.training.step import TrainState, train_step
from medseg_nn.masks import Tree, merge, partition


def accumulation_steps(settings: TrainSettings, device_count: int) -> int:
    """In how many parts a batch is taken."""
    share, uneven = divmod(settings.batch_size, device_count)
    if uneven:
        raise UserError(
            f"train.batch_size must be a multiple of the {device_count} devices, not {settings.batch_size}."
        )
    parts, uneven = divmod(share, min(settings.micro_batch_size or share, share))
    if uneven:
        raise UserError(
            f"train.micro_batch_size must divide the {share} images that each device gets of a batch."
        )
    return parts


class Trainer:
    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        seed: int,
        mesh: Mesh,
        accumulation: int = 1,
    ) -> None:
        def loss_function(variables: Tree, batch: Batch, _: jax.Array) -> tuple[jax.Array, Tree]:
            logits, batch_stats = model.decode(variables, model.encode(variables, batch), batch, train=True)
            return model.loss(logits, batch), batch_stats

        def step(state: TrainState, frozen: Tree, batch: Batch, key: jax.Array) -> tuple[TrainState, dict]:
            # On the whole batch, so that the draws do not depend on the parts it is taken in.
            batch = model.augment(jax.random.fold_in(key, state.step), batch)
            return train_step(loss_function, optimizer, state, frozen, batch, key, accumulation=accumulation)

        replicated = NamedSharding(mesh, PartitionSpec())
        trainable, frozen = partition(model.variables["params"], model.trainable_mask())
        create = jax.jit(functools.partial(TrainState.create, optimizer=optimizer), out_shardings=replicated)

        self.mesh = mesh
        self.state: TrainState = create(trainable, model.variables["batch_stats"])
        self.frozen, self._key = devices.replicate((frozen, jax.random.key(seed)), mesh)
        self._step = jax.jit(step, donate_argnums=0, out_shardings=replicated)
        self._compiled: jax.stages.Compiled | None = None

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """Start a step and return its metrics, without waiting for them. All batches have one shape."""
        batch = devices.split_batch(batch, self.mesh)
        arguments = (self.state, self.frozen, batch, self._key)
        if self._compiled is None:
            self._compiled = self._step.lower(*arguments).compile()
            allocator.expect_temporaries(getattr(self._compiled.memory_analysis(), "temp_size_in_bytes", 0))
        if jax.default_backend() == "cpu":
            # There, each queued step would hold its own gigabytes of temporaries.
            jax.block_until_ready(self.state)
        self.state, metrics = self._compiled(*arguments)
        return metrics

    def trained(self) -> Tree:
        return {"params": self.state.params, "batch_stats": self.state.batch_stats}

    def variables(self) -> Tree:
        """Valid until the next step, which takes over their memory."""
        return merge({"params": self.frozen}, self.trained())
