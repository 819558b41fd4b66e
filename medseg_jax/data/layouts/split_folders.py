"""A folder per split, each with paired folders or a table. Simple-ViLMedSAM's authors use this layout."""

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.split_names import SPLIT_NAMES
from medseg_jax.data.layouts.folders import read_paired_folders
from medseg_jax.data.layouts.table import read_table_of_cases
from medseg_jax.data.lookup import children, fold
from medseg_jax.data.options import Options


def read_split_folders(root: epath.Path, options: Options) -> list[Case]:
    folders = [path for path in children(root) if fold(path.name) in SPLIT_NAMES and children(path)]
    found = {f: read_table_of_cases(f, options) or read_paired_folders(f, options) for f in folders}
    if any(found.values()):
        for unread in (folder for folder in folders if not found[folder]):
            options.problems.report(
                f"{unread} has neither images/ and masks/ nor a table, unlike the other splits."
            )
    return [
        case.but(split=SPLIT_NAMES[fold(folder.name)]) for folder, cases in found.items() for case in cases
    ]
