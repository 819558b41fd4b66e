"""Run as a job: a few steps of both tiny models, saving the losses and the first step's gradients."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from benchmarks.batches import phantom_batches
from medseg_jax.models.registry import build_model, load_recipe
from medseg_jax.runtime import cluster, devices
from medseg_jax.training.sharding import on_own_devices
from medseg_jax.training.trainer import Trainer
from tests.support import draw_without_compiling

# At 144 pixels SAM has 324 tokens, enough for attention to go in blocks.
RECIPES = {"l3seg-tiny": {}, "vilmedsam-tiny": {"model.image_size": 144}}
BATCH_SIZE, STEPS = 8, 3


def main(out, shardings):
    cluster.join_job()
    draw_without_compiling(pytest.MonkeyPatch())
    # Plain descent that also keeps its last gradient. Adam would magnify the rounding of those near zero.
    optimizer = optax.chain(optax.trace(0.0), optax.scale(-0.01))
    for name, overrides in RECIPES.items():
        model = build_model(load_recipe(name, overrides))
        for sharding in shardings:
            trainer, losses = Trainer(model, optimizer, 0, devices.data_mesh(), sharding=sharding), []
            for batch in phantom_batches(model, BATCH_SIZE, STEPS):
                losses.append(float(trainer.step(batch)["loss"]))
                if len(losses) == 1:
                    kept = on_own_devices(trainer.state.optimizer, trainer.mesh, devices.local_mesh())
                    gradients = np.concatenate([np.ravel(x) for x in jax.device_get(jax.tree.leaves(kept))])
            facts = {
                "losses": losses,
                "gradients": gradients.tolist(),
                "hlo": trainer.compiled.as_text(),
                "statistics": sum(x.size for x in jax.tree.leaves(trainer.state.batch_stats)),
                "held": sum(
                    x.addressable_data(0).nbytes for x in jax.tree.leaves((trainer.state, trainer.frozen))
                ),
            }
            if cluster.is_leader():
                (Path(out) / f"{name}-{sharding}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
