"""Training batches, as a pure function of the seed and the step."""

from collections.abc import Iterator, Sequence
from typing import cast

import grain
import numpy as np

from medseg_jax.data.batch import Rows
from medseg_jax.data.store import Example, rows_of
from medseg_jax.runtime import cluster
from medseg_jax.runtime.threads import core_count

Draw = tuple[Example, str]


def plan_batches(
    examples: Sequence[Example], batch_size: int, seed: int, steps: int
) -> grain.MapDataset[grain.MapDataset[Draw]]:
    """Each step's examples and prompts, whatever the number of processes. A row is drawn when it is read.

    Every pass over the data has its own order, and a batch that straddles two passes is filled from the
    next, so all batches are full and no image is left out.
    """

    def with_prompt(example: Example, rng: np.random.Generator) -> Draw:
        wordings = example.case.prompts or ("",)
        return example, wordings[rng.integers(len(wordings))]

    passes = -(-steps * batch_size // len(examples))
    shuffled = grain.MapDataset.source(examples).seed(seed).shuffle().repeat(passes)
    if any(len(example.case.prompts) > 1 for example in examples):
        rows = shuffled.random_map(with_prompt)
    else:  # Seeding a generator for each row would take a fifth of the loader's time.
        rows = shuffled.map(lambda example: (example, example.case.prompt))
    return grain.MapDataset.range(steps).map(lambda step: rows[step * batch_size : (step + 1) * batch_size])


def read_batches(plan: grain.MapDataset[grain.MapDataset[Draw]]) -> Iterator[Rows]:
    """This process's rows of each batch. It neither draws nor reads any others."""

    def read(batch: grain.MapDataset[Draw]) -> Rows:
        draws = [cast(Draw, batch[index]) for index in cluster.own_share(range(len(batch)))]
        return rows_of([example for example, _ in draws], [prompt for _, prompt in draws])

    options = grain.ReadOptions(num_threads=min(core_count(), 4), prefetch_buffer_size=8)
    return iter(plan.map(read).to_iter_dataset(options))
