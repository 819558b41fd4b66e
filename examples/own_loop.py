"""Train L³Seg in a loop of your own, and save a model that the command accepts: python own_loop.py OUT"""

import functools
import sys

import jax
import optax
from discs import draw_discs

import medseg_jax
from medseg_nn import dice_bce_loss, merge, partition

scans, optimizer = list(draw_discs(64)), optax.adamw(5e-3)
segmenter = medseg_jax.create("l3seg-tiny", {"model.image_size": 32})
variables = segmenter.variables
trainable, frozen = partition(variables["params"], segmenter.trainable_mask(variables["params"]))


@functools.partial(jax.jit, donate_argnums=0)
def step(state, frozen, batch):
    trainable, batch_stats, moments = state

    def loss(trainable):
        variables = {"params": merge(frozen, trainable), "batch_stats": batch_stats}
        output = segmenter.apply(variables, batch, train=True)
        return dice_bce_loss(output.logits, batch.mask), output.batch_stats

    gradients, batch_stats = jax.grad(loss, has_aux=True)(trainable)
    updates, moments = optimizer.update(gradients, moments, trainable)
    return optax.apply_updates(trainable, updates), batch_stats, moments


state = trainable, variables["batch_stats"], optimizer.init(trainable)
for batch in segmenter.batches(scans, 8, epochs=8):
    state = step(state, frozen, batch)

segmenter.save({"params": merge(frozen, state[0]), "batch_stats": state[1]}, sys.argv[1])
scores = medseg_jax.evaluate(sys.argv[1], scans)
print(f"Validation Dice: {scores['dice_mean']:.3f}")
