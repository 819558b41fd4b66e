"""`medseg attribute --search`."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from medseg_jax.config.recipes import READING_DATA, flatten, refuse_unused, with_folders
from medseg_jax.data.batch import IGNORED
from medseg_jax.data.folders import list_data
from medseg_jax.data.splits import split_for_training
from medseg_jax.data.store import prepare
from medseg_jax.errors import UserError
from medseg_jax.models.registry import load_recipe
from medseg_jax.models.vilmedsam.attributor import Attributor
from medseg_jax.models.vilmedsam.bottleneck import Bottleneck
from medseg_jax.models.vilmedsam.letterbox import CLIP_SIDE, Letterbox, unpad_map
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import say, track
from medseg_jax.storage.files import PathLike, absolute, as_csv
from medseg_jax.storage.seals import Origin, require_replaceable, write_result

_BETAS, _SIGMAS = (0.1, 1.0, 2.0), (0.1, 1.0, 2.0)
_MAX_SEARCH_IMAGES = 50
_COLUMNS = ("beta", "sigma", "layer", "soft_dice")
_MODEL_KEYS = ("clip", "beta", "sigma", "layer", "attribution", "precision")
_USED_KEYS = (
    "seed",
    *(f"model.{key}" for key in _MODEL_KEYS),
    *READING_DATA,
    "data.folders",
    "data.validation_fraction",
)


def search_bottleneck(
    folders: Sequence[str], texts: Sequence[str], destination: PathLike, overrides: Mapping[str, Any]
) -> str:
    """Score each β, σ and ℓ of a grid by its maps' soft Dice on a validation split. Returns a summary."""
    if len(folders) > 1 or len(texts) > 1:
        raise UserError("--search takes one data folder and at most one --text.")
    if texts and "data.text" in overrides:
        raise UserError("Give either --text or data.text, not both.")
    table_file = absolute(destination) / "search.csv"
    refuse_unused(overrides, _USED_KEYS, "`attribute --search`")
    origin = Origin.of(
        "search", [str(absolute(f)) for f in folders], list(texts), sorted(flatten(overrides).items())
    )
    require_replaceable(table_file, origin)
    recipe = load_recipe("vilmedsam", {**overrides, **({"data.text": texts[0]} if texts else {})})
    recipe = with_folders(recipe, folders)
    ((_, cases),) = list_data(recipe.data)
    view = Letterbox(CLIP_SIDE, 16, as_authors=False)
    splits = split_for_training(prepare(cases, view), recipe.data.validation_fraction, recipe.seed)
    # Sorting by content makes the sample an arbitrary one, and the same each time.
    ranked = sorted(splits["val"], key=lambda e: e.image_digest if e.case.slice is None else e.truth_digest)
    examples = list(itertools.islice((e for e in ranked if e.has_truth()), _MAX_SEARCH_IMAGES))
    if not examples:
        raise UserError(f"{folders[0]} has no validation image with a mask that is not empty.")
    if not all(example.case.prompts for example in examples):
        raise UserError(f"{folders[0]} brings no word of its own. Give one with --text.")

    attributor = Attributor(recipe)
    if attributor.settings.attribution != "m2ib":
        raise UserError("Only M2IB has β, σ and ℓ to search. Leave model.attribution at m2ib.")
    # What the user has set stays fixed.
    fixed, last = attributor.settings, attributor.clip.module.config.vision.depth - 2
    choices = ((fixed.layer, range(max(last - 2, 0), last + 1)), (fixed.beta, _BETAS), (fixed.sigma, _SIGMAS))
    axes: list[Any] = [values if value is None else [value] for value, values in choices]
    scores: dict[Bottleneck, list[float]] = {
        Bottleneck(b, s, layer): [] for layer, b, s in itertools.product(*axes)
    }
    say(f"Trying {len(scores)} settings on {len(examples)} validation images.")
    share = cluster.own_share(examples)
    for example in track(share, len(share), "Searching"):
        arrays, truth = example.read()
        rows, columns = view.extent(truth.height, truth.width)
        counted = arrays["mask"][:rows, :columns] != IGNORED
        mask = arrays["mask"][:rows, :columns] * counted
        for bottleneck, dice in scores.items():
            square_map = attributor(
                arrays["clip_image"], example.case.prompts[0], tuple(bottleneck._asdict().items())
            )
            values = unpad_map(square_map, truth.height, truth.width, (columns, rows)) * counted
            dice.append(2 * float((values * mask).sum()) / float(values.sum() + mask.sum()))

    parts = zip(*cluster.gather(list(scores.values())), strict=True)
    means = (statistics.fmean(itertools.chain(*part)) for part in parts)
    table = sorted(((*b, mean) for b, mean in zip(scores, means, strict=True)), key=lambda row: -row[-1])
    cluster.from_leader(lambda: write_result(table_file, as_csv(_COLUMNS, table), origin))
    beta, sigma, layer, best = table[0]
    return (
        f"Best soft Dice: {best:.4f}\n"
        f"--set model.beta={beta} --set model.sigma={sigma} --set model.layer={layer}\n"
        "These are tuned on this data set, so a score on it with them is not strictly zero-shot.\n"
        f"All settings: {table_file}"
    )
