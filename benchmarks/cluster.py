"""What each device sends in a bfloat16 training step, compiled for 8 simulated devices.

    python -m benchmarks.cluster RECIPE [--set KEY=VALUE]...

No step runs, and no weights are loaded.
"""

import argparse

import jax

from benchmarks.collectives import collective_values
from benchmarks.models import imagined_machine
from medseg_jax.cli.options import parse_overrides
from medseg_jax.models.cost import count_parameters
from medseg_jax.models.registry import load_recipe
from medseg_jax.planning.plan import outline_step
from medseg_jax.runtime import devices


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    recipe, mesh = load_recipe(options.recipe, parse_overrides(options.set)), devices.data_mesh()
    step, batch, _ = outline_step(recipe, mesh, imagined_machine(device_count=mesh.size))
    print(f"Trained parameters: {count_parameters(step.state_shapes.params):,}")
    print(f"Batch statistics: {count_parameters(step.state_shapes.batch_stats):,}")
    for kind, values in collective_values(step.compile(batch).as_text()).items():
        print(f"Values in {kind}: {values:,}")


if __name__ == "__main__":
    main()
