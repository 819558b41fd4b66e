"""Which examples `evaluate` scores."""

from collections.abc import Collection, Sequence

from medseg_jax.data.formats.split_names import SPLITS, choose_split_names
from medseg_jax.data.groups import comparable, near_links
from medseg_jax.data.memory import whole_images
from medseg_jax.data.overlap import Overlap
from medseg_jax.data.store import Example
from medseg_jax.data.volumes import name_of
from medseg_jax.errors import UserError
from medseg_jax.models.examples import require_prompts
from medseg_jax.models.model import Model
from medseg_jax.runtime import cluster


def choose_splits(
    examples: Sequence[Example], overlap: Overlap, asked: str | Sequence[str] | None, data: str
) -> dict[str, list[Example]]:
    """The examples of each split to score."""
    splits = {name: [e for e in examples if overlap.split_of(e.row) == name] for name in SPLITS}
    present = [name for name, part in splits.items() if part]
    if not asked and not any(example.case.split for example in examples):
        if overlap.rests_on_serial_numbers():
            raise UserError(
                f"The images of {data} are new to the model, but it met patients with the same numbers. "
                "If they are other people, make the IDs differ, as with a letter before each. If they are "
                f"the same, choose with `split` among: {', '.join(present)}."
            )
        if present == ["train"]:
            raise UserError(
                f"The model met every image of {data} in training: itself, a copy, or its patient's ID. "
                "Give other data, or `split=train` to score it all the same. If equal IDs are different "
                "people's, make them differ."
            )
    return {name: splits[name] for name in choose_split_names(asked, present, data)}


def rows_named(examples: Sequence[Example], names: Collection[str]) -> set[int]:
    known, wanted = {name_of(example.case) for example in examples}, set(names)
    if unknown := wanted - known:
        raise UserError(
            f"`exclude={min(unknown)}` is not among the images to score. Give names as in per_image.csv, "
            f"such as {min(known)}."
        )
    return {example.row for example in examples if name_of(example.case) in wanted}


def rows_duplicating(examples: Sequence[Example], train: Sequence[Example]) -> set[int]:
    """Those whose image is, or nearly is, one of `train`. A volume is judged by its middle slice."""
    if not train:
        raise UserError("`without_duplicates` compares with the data's train split, and this data has none.")
    both = [*train, *examples]

    def search() -> list[int]:
        shown = comparable(both)
        known, scored = [i for i in shown if i < len(train)], [i for i in shown if i >= len(train)]
        twins = whole_images(both, [link.second for link in near_links(both, known, scored)])
        return [both[index].row for index in twins if index >= len(train)]

    return set(cluster.from_leader(search))


def require_scorable(examples: Sequence[Example], model: Model, data: str, controls: bool) -> None:
    if not (cases := [example.case for example in examples]):
        raise UserError(f"No image of {data} is left to score. Leave out fewer, or choose another `split`.")
    require_prompts(cases, model)
    if controls and not all(map(model.reads_prompt, cases)):
        raise UserError("`controls` would show nothing, because this model reads no prompt for these images.")
    if any(map(Example.has_truth, examples)):
        return
    if any(example.read()[1].ignored_bits for example in examples):
        raise UserError(
            f"With data.ignore={cases[0].ignore}, no mask in {data} has a target left. "
            "Set data.ignore to null if that value is the target here."
        )
    if cases[0].label:
        raise UserError(
            f"No mask in {data} has the label {cases[0].label}. Set data.label to another, "
            "or to null for masks with one label."
        )
