"""One optimiser step, as a pure function of any model's loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from medseg_nn.masks import Tree, merge

# (variables, batch, key) to the loss, the new batch statistics and, if you like, further scalars by name.
LossFunction = Callable[[Tree, Any, jax.Array], tuple[Any, ...]]


class TrainState(NamedTuple):
    """All that a step changes. Frozen parameters are not here, so they have no optimiser state."""

    step: Int[Array, ""]
    params: Tree
    batch_stats: Tree
    optimizer: optax.OptState

    @classmethod
    def create(cls, params: Tree, batch_stats: Tree, optimizer: optax.GradientTransformation) -> "TrainState":
        return cls(jnp.zeros((), jnp.int32), params, batch_stats, optimizer.init(params))


def train_step(
    loss_function: LossFunction,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    frozen: Tree,
    batch: Any,
    key: jax.Array,
    *,
    accumulation: int = 1,
) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
    """The next state, with this step's `loss`, `gradient_norm` and any further scalars.

    Pass the same `key` each time: it is folded with the step. Bind the first two arguments, then jit the
    rest and donate the state. With `accumulation`, the batch is taken in that many parts, one after another.
    """

    def gradients_of(part: Any, batch_stats: Tree, key: jax.Array) -> tuple[Tree, tuple[Tree, Tree]]:
        def loss_of(params: Tree) -> tuple[Float[Array, ""], tuple[Tree, Tree]]:
            variables = {"params": merge(frozen, params), "batch_stats": batch_stats}
            loss, new_stats, *further = loss_function(variables, part, key)
            return loss, (new_stats, dict(*further, loss=loss))

        return jax.grad(loss_of, has_aux=True)(state.params)

    def accumulate(carry: tuple[Tree, Tree], item: tuple[Any, jax.Array]) -> tuple[tuple[Tree, Tree], Tree]:
        (mean, batch_stats), (part, key) = carry, item
        gradients, (batch_stats, metrics) = gradients_of(part, batch_stats, key)
        return (optax.tree.add_scale(mean, 1 / accumulation, gradients), batch_stats), metrics

    key = jax.random.fold_in(key, state.step)
    if accumulation == 1:
        gradients, (batch_stats, metrics) = gradients_of(batch, state.batch_stats, key)
    else:
        # Interleaved, so that each part spans all the devices that the batch is split over.
        parts = jax.tree.map(lambda x: x.reshape(-1, accumulation, *x.shape[1:]).swapaxes(0, 1), batch)
        start, items = (
            (optax.tree.zeros_like(state.params), state.batch_stats),
            (parts, jax.random.split(key, accumulation)),
        )
        (gradients, batch_stats), by_part = jax.lax.scan(accumulate, start, items)
        metrics = jax.tree.map(jnp.mean, by_part)

    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    params = optax.apply_updates(state.params, updates)
    metrics = {**metrics, "gradient_norm": optax.tree.norm(gradients)}
    return TrainState(state.step + 1, params, batch_stats, optimizer_state), metrics
