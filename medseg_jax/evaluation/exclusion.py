"""Which examples `evaluate` leaves out on request."""

from collections.abc import Collection, Sequence

from medseg_jax.data.groups import comparable, near_links
from medseg_jax.data.memory import whole_images
from medseg_jax.data.store import Example
from medseg_jax.data.volumes import name_of
from medseg_jax.errors import UserError
from medseg_jax.runtime import cluster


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
