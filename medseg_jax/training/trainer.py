"""A model's training state on the device mesh, and the compiled step that advances it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from medseg_jax.allocator import Workspace
from medseg_jax.config.settings import Sharding, TrainSettings
from medseg_jax.data.batch import Batch
from medseg_jax.errors import UserError
from medseg_jax.models.model import Model, Output
from medseg_jax.models.precision import cast_frozen_kernels
from medseg_jax.runtime import cluster, devices
from medseg_jax.runtime.devices import AXIS, wait_on_cpu
from medseg_jax.training.objective import augment, stream_key, weighted_loss
from medseg_jax.training.packing import Packing
from medseg_jax.training.parts import Parts
from medseg_jax.training.sharding import on_own_devices, place, shardings_for
from medseg_jax.training.step import TrainState, train_step
from medseg_nn.masks import Tree, merge, partition

# By default a CPU starts every operation as early as it can, which takes up to a third more memory.
_COMPILER_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def accumulation_steps(settings: TrainSettings, device_count: int) -> int:
    """In how many parts a batch is taken."""
    share, uneven = divmod(settings.batch_size, device_count)
    if uneven:
        raise UserError(
            f"train.batch_size must be a multiple of the {device_count} devices, not {settings.batch_size}."
        )
    parts, uneven = divmod(share, settings.images_at_once(device_count))
    if uneven:
        raise UserError(
            f"train.micro_batch_size must divide the {share} images that each device gets of a batch."
        )
    return parts


class ShardedStep:
    """A model's jitted step with its arguments' shardings. Its weights and mesh may be abstract.

    The state's parameters, moments and batch statistics are packed.
    """

    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        mesh: Mesh | AbstractMesh,
        accumulation: int = 1,
        sharding: Sharding = "data",
        parts: Parts | None = None,
    ) -> None:
        parts = parts or Parts.of(model.recipe)

        def loss_function(packed: Tree, batch: Batch, key: jax.Array) -> tuple[jax.Array, Tree, Tree]:
            variables = self.unpack(packed)
            output = model.apply(variables, batch, train=True, key=stream_key(key, "dropout"))
            if not isinstance(output, Output) or output.logits.shape != batch.mask.shape:
                raise UserError(
                    f"A model's apply must return an Output with logits of shape {batch.mask.shape}."
                )
            auxiliary = {f"auxiliary/{name}": term for name, term in output.auxiliary.items()}
            loss = sum(
                auxiliary.values(), weighted_loss(model.recipe, parts.losses, output.logits, batch.mask)
            )
            return loss, self._statistics.pack(merge(variables["batch_stats"], output.batch_stats)), auxiliary

        def step(
            state: TrainState, frozen: Tree, batch: Batch, seed: jax.Array, finite: jax.Array
        ) -> tuple[TrainState, dict[str, jax.Array], jax.Array]:
            key = jax.random.key(seed)
            # On the whole batch, so that the draws do not depend on the parts it is taken in.
            batch = augment(model, parts.augmentations, jax.random.fold_in(key, state.step), batch)
            new, metrics = train_step(
                loss_function, optimizer, state, frozen, batch, key, accumulation=accumulation
            )
            # An update or a batch's variance can overflow by itself. The host is told as of a gradient.
            values = jax.tree.leaves((new.params, new.batch_stats))
            is_sound = jnp.array([jnp.isfinite(leaf).all() for leaf in values]).all()
            metrics["gradient_norm"] = jnp.where(is_sound, metrics["gradient_norm"], jnp.nan)
            # The host learns of a NaN a few steps late. Until then, the last good state stays as it is.
            finite &= jnp.isfinite(metrics["loss"]) & jnp.isfinite(metrics["gradient_norm"])
            return optax.tree.where(finite, new, state), metrics, finite

        create = functools.partial(TrainState.create, optimizer=optimizer)
        *trained, self.frozen_shapes = jax.eval_shape(lambda v: split_variables(v, model), model.variables)
        # A user's optimiser may go by each parameter's shape, path or norm.
        self._parameters, self._statistics = (
            Packing(trained[0], not parts.is_own_optimizer),
            Packing(trained[1]),
        )
        self.plain_state_shapes = functools.partial(jax.eval_shape, create, *trained)
        self.state_shapes = jax.eval_shape(create, *jax.eval_shape(self.pack, *trained))
        self.state_shardings = shardings_for(self.state_shapes, mesh, sharding)
        self.frozen_shardings = shardings_for(self.frozen_shapes, mesh, sharding)
        self.whole, self.rows = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(AXIS))
        self.shardings = (self.state_shardings, self.frozen_shardings, self.rows, self.whole, self.whole)
        outputs = (self.state_shardings, self.whole, self.whole)
        self.create = jax.jit(create, out_shardings=self.state_shardings)
        self.jitted = devices.jit_on(mesh, model.dtype, step, donate_argnums=0, out_shardings=outputs)

    def pack(self, params: Tree, batch_stats: Tree) -> tuple[Tree, Tree]:
        return self._parameters.pack(params), self._statistics.pack(batch_stats)

    def unpack(self, variables: Tree) -> Tree:
        """Packed `params` and `batch_stats`, as the model takes them."""
        return {
            "params": self._parameters.unpack(variables["params"]),
            "batch_stats": self._statistics.unpack(variables["batch_stats"]),
        }

    def pack_state(self, plain: TrainState) -> TrainState:
        """From a state of plain trees, on the host."""

        def names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
            return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

        def assemble(path: tuple[str, ...]) -> np.ndarray:
            return (self._statistics if path[0] == "batch_stats" else self._parameters).assemble(path, leaves)

        leaves = {names(path): leaf for path, leaf in jax.tree.leaves_with_path(plain)}
        return jax.tree.map_with_path(lambda path, _: assemble(names(path)), self.state_shapes)

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """The step for batches of this shape, ready to be lowered for any platform."""

        def abstract(sharding: NamedSharding, tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

        shapes = (self.state_shapes, self.frozen_shapes, batch, np.int32(0), np.True_)
        return self.jitted.trace(*jax.tree.map(abstract, self.shardings, shapes))

    def compile(self, batch: Batch) -> jax.stages.Compiled:
        return self.trace(batch).lower().compile(_COMPILER_OPTIONS)


def split_variables(variables: Tree, model: Model) -> tuple[Tree, Tree, Tree]:
    """The parameters that train, the batch statistics, and the frozen parameters."""
    trainable, frozen = partition(
        cast_frozen_kernels(variables, model)["params"], model.trainable_mask(variables["params"])
    )
    return trainable, variables["batch_stats"], frozen


def _copy_state(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)


class Trainer:
    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        seed: int,
        mesh: Mesh,
        accumulation: int = 1,
        sharding: Sharding = "data",
        parts: Parts | None = None,
    ) -> None:
        self.mesh, self.sharded_step = (
            mesh,
            ShardedStep(model, optimizer, mesh, accumulation, sharding, parts),
        )
        *trained, frozen = split_variables(model.variables, model)
        state, whole = self.sharded_step.state_shardings, self.sharded_step.whole
        self.state: TrainState = self.sharded_step.create(
            *place(self.sharded_step.pack(*jax.device_get(trained)), (state.params, state.batch_stats))
        )
        self.frozen = place(frozen, self.sharded_step.frozen_shardings)
        self._seed, self._finite = place((np.array(seed, np.int32), np.array(True)), (whole, whole))
        self.compiled: jax.stages.Compiled | None = None
        self._workspace = Workspace(0)
        self._unpack = jax.jit(self.sharded_step.unpack)
        self._copy = jax.jit(_copy_state, out_shardings=whole)

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """Start a step on this process's rows of a batch, and return its metrics without waiting for them.

        All batches have one shape. They may already be split over the mesh.
        """
        if any(getattr(x, "sharding", None) != self.sharded_step.rows for x in jax.tree.leaves(batch)):
            batch = devices.split_batch(batch, self.mesh)
        if self.compiled is None:
            self.compiled = self.sharded_step.compile(batch)
            self._workspace = Workspace(getattr(self.compiled.memory_analysis(), "temp_size_in_bytes", 0))
            cluster.gather(None)  # A collective gives up on a process that is still compiling.
        wait_on_cpu(self.state)
        self._workspace.prepare()
        self.state, metrics, self._finite = self.compiled(
            self.state, self.frozen, batch, self._seed, self._finite
        )
        return metrics

    def snapshot(self) -> TrainState:
        """A whole copy of the state, which the next step does not donate. A collective; it does not wait."""
        return self._copy(self.state)

    def trained(self) -> Tree:
        """A whole copy as plain trees, on this process's devices. A collective."""
        trained = {"params": self.state.params, "batch_stats": self.state.batch_stats}
        return self._unpack(on_own_devices(trained, self.mesh, devices.local_mesh()))

    def variables(self) -> Tree:
        """As `trained`, with the frozen parameters, for work between steps."""
        wait_on_cpu(self.state)
        self._workspace.release()
        return merge(on_own_devices({"params": self.frozen}, self.mesh, devices.local_mesh()), self.trained())
