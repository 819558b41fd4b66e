"""Which examples `evaluate` leaves out on request."""

from collections.abc import Collection, Sequence

from medseg_jax.data.checks.duplicates import find_duplicates, signature_of
from medseg_jax.data.samples import map_samples
from medseg_jax.data.store import Example
from medseg_jax.data.volumes import name_of, volumes_of
from medseg_jax.errors import UserError
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import track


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
    known, scored = (
        [part[volume.start : volume.stop] for volume in volumes_of([example.case for example in part])]
        for part in (train, examples)
    )
    volumes = known + scored

    def search() -> list[int]:
        middles = [volume[len(volume) // 2].case for volume in volumes]
        found = map_samples(lambda _, read: signature_of(read().picture.image), middles)
        signatures = dict(enumerate(track(found, len(middles), "Comparing with train")))
        pairs = find_duplicates(signatures, [range(len(known)), range(len(known), len(volumes))])
        return [example.row for index in {pair.second for pair in pairs} for example in volumes[index]]

    return set(cluster.from_leader(search))
