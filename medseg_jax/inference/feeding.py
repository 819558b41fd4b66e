"""Batches of a data set for a program's own loop."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from medseg_jax.config.settings import Recipe
from medseg_jax.data.batch import Batch, Rows
from medseg_jax.data.folders import list_data, with_data, with_words
from medseg_jax.data.formats.split_names import SPLITS, choose_split_names
from medseg_jax.data.loader import plan_batches, read_batches
from medseg_jax.data.memory import add_seen
from medseg_jax.data.records import Data
from medseg_jax.data.store import first_prompts, rows_of
from medseg_jax.errors import UserError
from medseg_jax.inference.predictor import in_groups
from medseg_jax.models.examples import (
    load_frozen_parts,
    prepare_for_training,
    require_prompts,
    training_splits,
)
from medseg_jax.models.model import Model
from medseg_jax.runtime.threads import PREFETCH_THREADS, in_threads


def feed(
    model: Model,
    recipe: Recipe,
    data: Data,
    split: str,
    epochs: int,
    seen: Mapping[str, list[str]],
    shuffles: Iterator[int],
) -> tuple[Iterator[Batch], dict[str, list[str]], Recipe]:
    """The batches, what the model has `seen` after training on them, and the recipe as it read the data.

    `shuffles` numbers the orders.
    """
    if not isinstance(epochs, int | np.integer) or epochs < 1:
        raise UserError(f"epochs cannot be {epochs!r}. Give a whole number from 1.")
    recipe, records = with_data(recipe, data)
    listings = list_data(recipe.data, records)
    data_sets = prepare_for_training(model, recipe, listings)
    splits = training_splits(recipe, [each.name for each in listings], data_sets, seen)
    (name,) = choose_split_names([split], [name for name in SPLITS if splits[name]], "The data")
    examples, size = splits[name], recipe.train.batch_size
    require_prompts([example.case for example in examples], model)
    load_frozen_parts(model, examples)
    rows: Iterable[Rows]
    if name == "train":
        steps, seen = epochs * -(-len(examples) // size), add_seen(seen, splits)
        rows = read_batches(plan_batches(examples, size, recipe.seed + next(shuffles), steps))
    else:
        groups = (group for _ in range(epochs) for group in in_groups(examples, size))
        rows = (rows_of(group, first_prompts(group)) for group in groups)
    return in_threads(model.batch, rows, PREFETCH_THREADS), dict(seen), with_words(recipe, listings)
