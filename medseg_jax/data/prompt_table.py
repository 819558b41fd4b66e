"""Matching a table's prompts to images that were named apart from it."""

import collections
import os
import posixpath
from collections.abc import Iterable, Sequence

from etils import epath

from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.formats.tables import read_table
from medseg_jax.data.lookup import as_number, as_posix, fold, is_absolute
from medseg_jax.errors import UserError


def prompts_from_table(table: epath.Path, images: Sequence[epath.Path]) -> dict[epath.Path, list[str]]:
    """Each image's prompts. A row may name its image by any ending of its path, or by its stem."""
    rows = collections.defaultdict(list)
    for row in read_table(table):
        rows[posixpath.normpath(fold(as_posix(row.cells["image"])))].append(row)
    # Where no row has an image's own name: a number without its zeros, or a path on another machine.
    loose: dict[str | None, list[str]] = collections.defaultdict(list)
    for name, (row, *_) in rows.items():
        moved = is_absolute(name) and not os.path.isdir(os.path.dirname(row.cells["image"]))
        for alias in _endings(name.split("/")) if moved else filter(None, [as_number(name)]):
            loose[alias].append(name)

    prompts = {}
    claimed: dict[str, epath.Path] = {}
    for image in images:
        # QaTa-COV19's tables name the mask.
        own = list(map(fold, [*_endings(image.parts), stem_of(image), f"mask_{image.name}"]))
        names = [name for name in own if name in rows][:1] or next(
            (loose[name] for name in (*own, as_number(stem_of(image))) if name in loose), []
        )
        if not names:
            raise UserError(f"{table} has no row for {image}. Add one, or leave the image out.")
        name = names[0]
        if len(names) > 1:
            raise UserError(
                f"{rows[name][0].where} or {rows[names[1]][0].where} could mean {image}. Keep one."
            )
        if claimed.setdefault(name, image) != image:
            raise UserError(
                f"{rows[name][0].where} could mean {claimed[name]} or {image}. Give its folder too."
            )
        for row in rows[name]:
            if not row.prompts:
                raise UserError(f"{row.where} has no prompt. Put one in the column text.")
        prompts[image] = list(dict.fromkeys(row.prompts[0] for row in rows[name]))
    return prompts


def _endings(parts: Sequence[str]) -> Iterable[str]:
    """The longest first."""
    return [posixpath.join(*parts[start:]) for start in range(len(parts))]
