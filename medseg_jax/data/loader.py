"""Training batches, as a pure function of the seed and the step."""

from collections.abc import Iterator, Sequence

import grain
import numpy as np

from medseg_jax.data.store import Example
from medseg_jax.models.protocol import Arrays, stack


def training_batches(
    examples: Sequence[Example], batch_size: int, seed: int, steps: range
) -> Iterator[tuple[Arrays, list[str]]]:
    """Each step's arrays and prompts.

    Every pass over the data has its own order, and a batch that straddles two passes is filled from the
    next, so all batches are full and no image is left out.
    """

    def read(example: Example, rng: np.random.Generator) -> tuple[Arrays, str]:
        wordings = example.case.prompts or ("",)
        return example.read()[0], wordings[rng.integers(len(wordings))]

    def collate(items: Sequence[tuple[Arrays, str]]) -> tuple[Arrays, list[str]]:
        return stack([arrays for arrays, _ in items]), [prompt for _, prompt in items]

    passes = -(-steps.stop * batch_size // len(examples))
    shuffled = grain.MapDataset.source(examples).seed(seed).shuffle().repeat(passes)
    batches = shuffled.random_map(read).batch(batch_size, batch_fn=collate)[steps.start : steps.stop]
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=4, prefetch_buffer_size=8)))
