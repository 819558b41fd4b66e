"""One optimiser step, as a pure function of any model's loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from medseg_nn.masks import Tree, merge

# (variables, batch, key) to the loss and the new batch statistics.
LossFunction = Callable[[Tree, Any, jax.Array], tuple[Float[Array, ""], Tree]]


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
) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
    """The next state, with this step's `loss` and `gradient_norm`.

    Pass the same `key` each time: it is folded with the step. Bind the first two arguments, then jit the
    rest and donate the state.
    """

    def loss_of(params: Tree) -> tuple[Float[Array, ""], Tree]:
        variables = {"params": merge(frozen, params), "batch_stats": state.batch_stats}
        return loss_function(variables, batch, jax.random.fold_in(key, state.step))

    (loss, batch_stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    params = optax.apply_updates(state.params, updates)
    metrics = {"loss": loss, "gradient_norm": optax.tree.norm(gradients)}
    return TrainState(state.step + 1, params, batch_stats, optimizer_state), metrics
