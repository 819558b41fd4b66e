"""QaTa-COV19 as its publisher ships it, and any data set in the layout of Ariadne's Thread."""

import re

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.formats.split_names import split_named
from medseg_jax.data.formats.tables import is_table, read_table
from medseg_jax.data.layouts.folders import pair_up, remark_on_unused
from medseg_jax.data.layouts.table_files import tables_in
from medseg_jax.data.layouts.table_splits import within
from medseg_jax.data.lookup import ImageFinder, child, children, fold, split_children
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError

_QATA_NAME = re.compile(r"covid_\d+|(sub-S\d+)_.*", re.I)


def read_qata(root: epath.Path, options: Options) -> list[Case]:
    """A folder per split with `Images` and `Ground-truths` or `GTs`, and any prompts in `prompt/`."""
    for name in ("QaTa-COV19", "QaTa-COV19-v2"):
        root = child(root, name) or root
    tables, cases = child(root, "prompt", "prompts"), []
    listed = [(split_named(path.stem), path) for path in filter(is_table, children(tables))]
    for split, folder in split_children(root):
        images, masks = child(folder, "images"), child(folder, "ground-truths", "gts")
        if images is None or masks is None:
            continue
        if tables is None:
            # A table of the user's own beside these folders is for another reader.
            if fold(folder.name).endswith(" set") and not tables_in(root):
                cases += [case.but(split=split) for case in pair_up(images, masks, options)]
        elif own := [table for named, table in listed if named == split]:
            # Ariadne's Thread keeps validation images in the folder for training.
            if split == "train" and "val" not in dict(split_children(root)):
                own += [table for named, table in listed if named == "val"]
            cases += _listed(own, images, masks, options)
        else:
            options.problems.report(f"{folder} has no prompts. Put their table at {tables / split}.csv.")
    return at_level(cases, root, options, has_sentences=tables is not None)


def at_level(cases: list[Case], root: epath.Path, options: Options, has_sentences: bool) -> list[Case]:
    """With QaTa-COV19's shorter prompts and its patients, if the names are that data set's."""
    if not cases:
        return []
    matches = [_QATA_NAME.fullmatch(case.name) for case in cases]
    if 2 * sum(map(bool, matches)) <= len(cases):
        options.require_level(root, "full", "word")
        return cases
    options.require_level(root, "full", "part_a", "word")

    def prompts(case: Case) -> tuple[str, ...]:
        if options.level == "word" or not has_sentences:
            return ("infection",)
        clauses = 2 if options.level == "part_a" else None
        return tuple(",".join(text.split(",")[:clauses]) for text in case.prompts)

    return [
        case.but(prompts=prompts(case), patient=case.patient or (match and match[1]))
        for case, match in zip(cases, matches, strict=True)
    ]


def _listed(tables: list[epath.Path], images: epath.Path, masks: epath.Path, options: Options) -> list[Case]:
    finder, cases = ImageFinder(), []
    for table, row in ((path, row) for path in tables for row in read_table(path, options.problems)):
        with options.problems.skipping():
            # The table names the mask.
            name = re.sub("^mask_", "", row.cells["image"], flags=re.I)
            image = finder.find(name, images) or finder.find(stem_of(epath.Path(name)), images)
            if "mask" in row.cells:
                mask = finder.find_written(row.cells["mask"], masks, masks.parent)
            else:
                mask = finder.find(f"mask_{name}", masks) or finder.find(name, masks)
            if image is None or mask is None:
                raise UserError(f"{row.where}: {name} is not in {masks if image else images}.")
            split = within(split_named(table.stem), row.split, row.where)
            cases.append(Case(stem_of(image), image, (mask,), row.prompts, split, row.patient, options.label))
    remark_on_unused(images, cases, f"has no usable row in {tables[0].name}", options)
    return cases
