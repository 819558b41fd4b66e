"""Peak memory of one LoRA training step of Simple-ViLMedSAM on the CPU: SAM ViT-H, 1024 pixels, batch 1.

    python -m benchmarks.vilmedsam_memory

The weights are random, so nothing is downloaded. The figure is the process's peak resident size on Linux.
"""

import argparse
import resource
import time

import jax
import numpy as np
import optax

from medseg_nn import dice_bce_loss, merge, partition
from tests.support import randomised
from vilmedsam_jax import SAM_VIT_H, ViLMedSAM, ViLMedSAMConfig

LIMIT_GB = 20
MODEL = ViLMedSAM(ViLMedSAMConfig(SAM_VIT_H, remat=True))
OPTIMISER = optax.adamw(1e-4)


@jax.jit
def step(trainable: dict, state: optax.OptState, frozen: dict, statistics: dict, batch: tuple) -> tuple:
    images, maps, masks = batch

    def loss(trainable: dict) -> tuple[jax.Array, dict]:
        variables = {"params": merge(frozen, trainable), "batch_stats": statistics}
        logits, updated = MODEL.apply(variables, images, maps, train=True, mutable="batch_stats")
        return dice_bce_loss(logits, masks, squared=True), updated

    (value, updated), gradients = jax.value_and_grad(loss, has_aux=True)(trainable)
    updates, state = OPTIMISER.update(gradients, state, trainable)
    return value, optax.apply_updates(trainable, updates), state, updated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--estimate", action="store_true", help="stop after the compiler's estimate")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    images = rng.standard_normal((1, 1024, 1024, 3), np.float32)
    maps = 255 * rng.random((1, 64, 64), np.float32)
    batch = images, maps, images[..., 0] > 0

    def arguments(variables: dict) -> tuple:
        trainable, frozen = partition(variables["params"], MODEL.trainable_mask(variables["params"]))
        return trainable, OPTIMISER.init(trainable), frozen, variables["batch_stats"], batch

    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), images, maps)
    compiled = step.lower(*jax.eval_shape(arguments, shapes)).compile()
    planned = compiled.memory_analysis()
    print(
        f"The compiler plans {planned.argument_size_in_bytes / 1e9:.1f} GB of arguments "
        f"and {planned.temp_size_in_bytes / 1e9:.1f} GB of temporaries.",
        flush=True,
    )
    if options.estimate:
        return

    inputs = arguments(jax.device_put(randomised(shapes)))
    start = time.perf_counter()
    loss, *_ = jax.block_until_ready(compiled(*inputs))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"One step: loss {loss:.3f}, {time.perf_counter() - start:.0f} s, a peak of {peak_gb:.1f} GB.")
    if not np.isfinite(loss) or peak_gb > LIMIT_GB:
        raise SystemExit(f"The step must give a finite loss within {LIMIT_GB} GB.")


if __name__ == "__main__":
    main()
