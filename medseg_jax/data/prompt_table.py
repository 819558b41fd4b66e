"""Matching a table's prompts to images that were named apart from it."""

import collections
import posixpath
from collections.abc import Sequence

from etils import epath

from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.formats.tables import read_table
from medseg_jax.data.lookup import fold
from medseg_jax.errors import UserError


def prompts_from_table(table: epath.Path, images: Sequence[epath.Path]) -> dict[epath.Path, list[str]]:
    """Each image's prompts. A row may name its image by any ending of its path, or by its stem."""
    rows = collections.defaultdict(list)
    for row in read_table(table):
        rows[posixpath.normpath(fold(row.cells["image"]).replace("\\", "/"))].append(row)

    prompts = {}
    claimed: dict[str, epath.Path] = {}
    for image in images:
        endings = [posixpath.join(*image.parts[start:]) for start in range(len(image.parts))]
        # QaTa-COV19's tables name the mask.
        names = map(fold, [*endings, stem_of(image), f"mask_{image.name}"])
        if (name := next((name for name in names if name in rows), None)) is None:
            raise UserError(f"{table} has no row for {image}. Add one, or leave the image out.")
        if claimed.setdefault(name, image) != image:
            raise UserError(
                f"{rows[name][0].where} could mean {claimed[name]} or {image}. Give its folder too."
            )
        for row in rows[name]:
            if not row.prompts:
                raise UserError(f"{row.where} has no prompt. Put one in the column text.")
        prompts[image] = list(dict.fromkeys(row.prompts[0] for row in rows[name]))
    return prompts
