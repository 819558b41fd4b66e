"""A folder per split, each with paired folders or a table. Simple-ViLMedSAM's authors use this layout."""

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.layouts.folders import read_paired_folders
from medseg_jax.data.layouts.table import read_table_of_cases
from medseg_jax.data.layouts.table_splits import within
from medseg_jax.data.lookup import children, split_children
from medseg_jax.data.options import Options


def read_split_folders(root: epath.Path, options: Options) -> list[Case]:
    splits = {folder: split for split, folder in split_children(root) if children(folder)}
    found = {
        folder: read_table_of_cases(folder, options) or read_paired_folders(folder, options)
        for folder in sorted(splits, key=str)
    }
    if any(found.values()):
        for unread in (folder for folder in found if not found[folder]):
            options.problems.report(
                f"{unread} has neither images/ and masks/ nor a table, unlike the other splits."
            )
    return [
        case.but(split=within(splits[folder], case.split, case.image))
        for folder, cases in found.items()
        for case in cases
    ]
