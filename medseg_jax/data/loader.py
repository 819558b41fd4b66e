"""Training batches, as a pure function of the seed and the step."""

from collections.abc import Iterator, Sequence

import grain
import numpy as np

from medseg_jax import cluster
from medseg_jax.data.store import Example
from medseg_jax.models.protocol import Arrays, stack


def plan_batches(
    examples: Sequence[Example], batch_size: int, seed: int, steps: int
) -> grain.MapDataset[list[tuple[Example, str]]]:
    """Each step's examples and prompts, whatever the number of processes.

    Every pass over the data has its own order, and a batch that straddles two passes is filled from the
    next, so all batches are full and no image is left out.
    """

    def with_prompt(example: Example, rng: np.random.Generator) -> tuple[Example, str]:
        wordings = example.case.prompts or ("",)
        return example, wordings[rng.integers(len(wordings))]

    passes = -(-steps * batch_size // len(examples))
    shuffled = grain.MapDataset.source(examples).seed(seed).shuffle().repeat(passes)
    return shuffled.random_map(with_prompt).batch(batch_size, batch_fn=list)[:steps]


def read_batches(plan: grain.MapDataset[list[tuple[Example, str]]]) -> Iterator[tuple[Arrays, list[str]]]:
    """This process's rows of each batch. It reads no others."""

    def read(batch: list[tuple[Example, str]]) -> tuple[Arrays, list[str]]:
        rows = cluster.own_share(batch)
        return stack([example.read()[0] for example, _ in rows]), [prompt for _, prompt in rows]

    return iter(plan.map(read).to_iter_dataset(grain.ReadOptions(num_threads=4, prefetch_buffer_size=8)))
