"""From a recipe and data to a finished run."""

from collections.abc import Mapping, Sequence
from typing import Any

from medseg_jax.config.recipes import flatten, override
from medseg_jax.config.settings import Recipe
from medseg_jax.data.augmentation import Augmentation
from medseg_jax.data.folders import list_data, with_data, with_words
from medseg_jax.data.known_patients import Seen, with_patients, write_patients
from medseg_jax.data.memory import add_seen
from medseg_jax.data.overlap import Overlap
from medseg_jax.data.records import Data
from medseg_jax.data.splits import Splits, joined, with_shots
from medseg_jax.data.store import Example, first_prompts
from medseg_jax.errors import UserError
from medseg_jax.evaluation.scoring import Scoring, remarks_of, rows_for_table, summarise_examples
from medseg_jax.inference.loading import with_start
from medseg_jax.inference.segmenter import Segmenter
from medseg_jax.metrics.results import Scores
from medseg_jax.metrics.tolerance import DEFAULT_TOLERANCE
from medseg_jax.models.bases import digest_parameters
from medseg_jax.models.examples import load_frozen_parts, prepare_for_training, training_splits
from medseg_jax.models.model import Model
from medseg_jax.models.registry import RecipeLike, build_model, load_recipe, read_saved_model
from medseg_jax.models.saved import SavedModel
from medseg_jax.report.page import describe_results, write_report
from medseg_jax.runtime import cluster, devices
from medseg_jax.runtime.console import say
from medseg_jax.runtime.failures import ending_job_on_failure
from medseg_jax.runtime.process import tuned_for_work
from medseg_jax.storage.files import PathLike, absolute
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.training.callbacks import Callback, Callbacks
from medseg_jax.training.history import read_lines
from medseg_jax.training.loop import Loop
from medseg_jax.training.objective import Loss
from medseg_jax.training.optimizer import Optimizer
from medseg_jax.training.parts import Parts, settings_for_passed
from medseg_jax.training.run import Run
from medseg_jax.training.stored_splits import read_splits, splits_as_stored, write_splits
from medseg_jax.training.trainer import accumulation_steps

# Stored runs hash this many of a folder's model settings, blank where unset.
_HASHED_SETTINGS = 3
_DATA = "images and masks"


@ending_job_on_failure()
@tuned_for_work()
def train(
    recipe: RecipeLike,
    data: Data | None,
    out: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    init: PathLike | None = None,
    loss: Loss | None = None,
    augmentation: Augmentation | None = None,
    optimizer: Optimizer | None = None,
    on_step: Callback | None = None,
    on_validation: Callback | None = None,
) -> Segmenter:
    """Train a model, or resume its run. Under a cluster's launcher it joins the job's other processes.

    Args:
        recipe: A built-in name, a YAML file, or a `Model` class or its registered name.
        data: A folder or a table, or a list of them. Or a sequence of records, each with `image`, `mask` and
            `text`, and perhaps `split` and `patient`. None takes the recipe's `data.folders`.
        out: The run's folder.
        overrides: Keys of the recipe to change.
        init: A run or a model to start from.
        loss: A function of logits and masks, in place of the recipe's Dice and cross-entropy.
        augmentation: A function of a key and a `Batch`, applied after the recipe's.
        optimizer: An Optax optimiser, or a function that makes one from the recipe's schedule.
        on_step: Gets each line of `history.jsonl`, a few steps after its step.
        on_validation: Gets each line of `validation.jsonl`. If it returns True, training ends there.

    Returns:
        The best model, with its scores in `validation`.

    Example:
        records = [{"image": image, "mask": mask, "text": "lung"} for image, mask in zip(images, masks)]
        segmenter = medseg_jax.train("l3seg-tiny", records, "runs/lungs", {"train.epochs": 5})
    """
    cluster.join_job()
    given = {"loss": loss, "augmentation": augmentation, "optimizer": optimizer}
    passed = {kind: part for kind, part in given.items() if part is not None}
    changes = settings_for_passed(passed) | flatten(overrides or {}) | ({"init": init} if init else {})
    settings, records = with_data(load_recipe(recipe, changes), data)
    run = Run(absolute(out))
    settled = cluster.from_leader(lambda: run.settled(settings, changes))
    settings, start = with_start(override(settings, settled), changes | settled)
    parts = Parts.of(settings, passed)
    cluster.from_leader(lambda: run.check(settings))
    accumulation_steps(settings.train, devices.data_mesh().size)
    listings = list_data(settings.data, records)
    settings = with_words(settings, listings)
    say(f"Loading the model on {devices.describe_devices()}.")
    model = build_model(settings, start)
    names, data_sets = [each.name for each in listings], prepare_for_training(model, settings, listings)
    before = with_patients(start.seen, start.folder) if start else {}
    splits = _stored_splits(run, settings, names, data_sets) or training_splits(
        settings, names, data_sets, before
    )
    _announce(splits, settings)
    load_frozen_parts(model, splits["train"] + splits["val"])

    with run.claim(settings, _hashes(model, splits, start) | dict(parts.code)):
        seen = add_seen(before, splits)
        if cluster.is_leader():
            write_splits(run.folder, splits)
            write_patients(run.folder, before, splits)
        overlap = cluster.from_leader(lambda: _check_overlap(splits, with_patients(seen, run.best_model)))
        loop = Loop(run, model, parts, splits, seen, Callbacks(on_step, on_validation))
        loop.train()
        segmenter = Segmenter(
            loop.best_predictor(), run.best_model, seen, read_saved_model(run.best_model).digest
        )
        segmenter.validation = _validate_and_report(segmenter, splits["val"], overlap, run)
    return segmenter


def _stored_splits(
    run: Run, recipe: Recipe, names: Sequence[str], data_sets: Sequence[Sequence[Example]]
) -> Splits | None:
    """Those of a run that has begun, if this is its data. A collective."""
    if not (record := cluster.from_leader(run.begun)):
        return None
    validated = cluster.from_leader(
        lambda: [p for p, name in read_splits(run.folder).items() if name == "val"]
    )
    for parts in splits_as_stored(validated, data_sets):
        named = zip(names, parts, strict=True)
        splits = joined([with_shots(name, part, recipe.data.shots, recipe.seed) for name, part in named])
        if _hash_of(splits) == record["hashes"].get(_DATA):
            return splits
    return None


def _check_overlap(splits: Splits, seen: Seen) -> dict[str, Any]:
    """The validation's metrics of overlap. It is only said, since published splits must stay usable."""
    examples = splits["val"] + splits["test"]
    val, test = range(len(splits["val"])), range(len(splits["val"]), len(examples))
    overlap = Overlap(examples + splits["train"], seen)
    of_test = overlap.leaks(test, "the test images")
    for leak in overlap.leaks(val, "the validation images") + of_test:
        say(leak)
    return overlap.counts(val) | {"remarks": overlap.remarks(val) + of_test}


def _announce(splits: Splits, recipe: Recipe) -> None:
    if not splits["train"]:
        raise UserError("The data has no train split. Mark some rows as train, or give other `data`.")
    say("Images: " + ", ".join(f"{len(examples)} {name}" for name, examples in splits.items()) + ".")
    if not splits["val"] and recipe.init and recipe.data.validation_fraction:
        say("Images and patient IDs that the starting model was trained on are never drawn for validation.")
    if not splits["val"]:
        say("With no validation images there is no early stopping, and the last model counts as the best.")


def _validate_and_report(
    segmenter: Segmenter, examples: list[Example], overlap: Mapping[str, Any], run: Run
) -> Scores | None:
    predictor, scores, sections = segmenter.predictor, None, []
    if examples:
        (results,) = Scoring(predictor, examples, [first_prompts(examples)], DEFAULT_TOLERANCE).scores()
        remarks = remarks_of(predictor.model, examples) + overlap["remarks"]
        metrics = {**summarise_examples(examples, results), **overlap, "remarks": remarks}
        scores = Scores("Validation, best model", metrics, rows_for_table(examples, results, lambda _: "val"))
        if cluster.is_leader():
            sections.append(describe_results(scores.title, scores, predictor, examples, results))

    def write() -> None:
        curves = read_lines(run.history), read_lines(run.validation)
        write_report(run.report, "Run", predictor.model.recipe, sections, *curves)

    cluster.from_leader(write)
    return scores


def _hash_of(splits: Splits) -> str:
    return fingerprint(
        [[(e.image_digest, e.truth_digest) for e in splits[name]] for name in ("train", "val")]
    )


def _hashes(model: Model, splits: Splits, start: SavedModel | None) -> dict[str, str]:
    """Of the data and weights that shape the result."""

    def request(example: Example) -> tuple[object, ...]:
        own = tuple(map(dict(example.case.model_settings).get, model.settings.FOLDER_KEYS))
        return example.case.prompts, own + (None,) * (_HASHED_SETTINGS - len(own))

    used = [splits["train"], splits["val"]]
    hashes = {
        _DATA: _hash_of(splits),
        "prompts": fingerprint([list(map(request, part)) for part in used]),
    }
    hashes |= {f"model.{key}": digest for key, digest in model.provenance().base_hashes().items()}
    weights = start.variables if start else model.pretrained()
    return hashes | ({"init": digest_parameters(weights)} if weights else {})
