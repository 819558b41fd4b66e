"""Recognising a data folder's layout and reading its cases."""

import dataclasses

from etils import epath

from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data.case import Case
from medseg_jax.data.formats.tables import clean_prompt
from medseg_jax.data.layouts.busi import read_busi
from medseg_jax.data.layouts.chest_ct import read_chest_ct
from medseg_jax.data.layouts.completion import complete, with_patients
from medseg_jax.data.layouts.covid_qu_ex import read_covid_qu_ex
from medseg_jax.data.layouts.folders import read_paired_folders
from medseg_jax.data.layouts.isic import read_isic
from medseg_jax.data.layouts.lvit import read_lvit
from medseg_jax.data.layouts.medvlsm import read_medvlsm
from medseg_jax.data.layouts.nnunet import read_nnunet
from medseg_jax.data.layouts.prepared import DATASET_INFO, read_prepared
from medseg_jax.data.layouts.qata import read_qata
from medseg_jax.data.layouts.split_folders import read_split_folders
from medseg_jax.data.layouts.table import read_table_of_cases
from medseg_jax.data.layouts.unread import report_unread_folders
from medseg_jax.data.lookup import children
from medseg_jax.data.options import Options
from medseg_jax.data.problems import Problems
from medseg_jax.errors import UserError
from medseg_jax.storage.links import data_path

# The most specific first. Each finds no cases in a folder that is not its own.
_READERS = {
    "medvlsm": read_medvlsm,
    "nnU-Net or Decathlon": read_nnunet,
    "LViT": read_lvit,
    "QaTa-COV19 or Ariadne's Thread": read_qata,
    "COVID-QU-Ex": read_covid_qu_ex,
    "chest CT": read_chest_ct,
    "table": read_table_of_cases,
    "a folder per split": read_split_folders,
    "BUSI": read_busi,
    "ISIC": read_isic,
    "images and masks": read_paired_folders,
    "TFDS": read_prepared,
}


@dataclasses.dataclass(frozen=True)
class DataSet:
    layout: str
    cases: list[Case]


def read_cases(folder: Folder, defaults: DataSettings) -> list[Case]:
    return read_data_set(folder, defaults, Problems()).cases


def read_data_set(folder: Folder, defaults: DataSettings, problems: Problems) -> DataSet:
    root = data_path(folder.path)
    if not root.exists():
        raise UserError(f"The data folder {root} does not exist.")
    options = Options(
        folder.prompts or defaults.prompts,
        folder.label or defaults.label,
        folder.window or defaults.window,
        problems,
        folder.ignore or defaults.ignore,
    )
    found = _recognise(root, options)
    text = defaults.text if folder.text is None else folder.text
    prompts = None if text is None else (clean_prompt(text, "data.text"),)
    own = tuple(folder.further.items())
    # The text comes first, because rows that it makes alike are merged.
    cases = [
        case.but(prompts=prompts or case.prompts, model_settings=own, ignore=options.ignore or case.ignore)
        for case in found.cases
    ]
    cases = with_patients(cases, root) if found.layout == "TFDS" else complete(cases, root, options)
    return DataSet(found.layout, cases)


def _recognise(root: epath.Path, options: Options) -> DataSet:
    # A prepared data set's own JSON files are no tables.
    for layout in ["TFDS"] if (root / DATASET_INFO).exists() else _READERS:
        if (cases := _READERS[layout](root, options)) or options.problems.found:
            # ISIC ships the masks of other tasks too.
            if cases and layout not in ("ISIC", "TFDS"):
                report_unread_folders(root, cases, options.problems)
            return DataSet(layout, cases or [])
    inner = [path for path in children(root) if not path.name.startswith((".", "__MACOSX")) and path.is_dir()]
    if len(inner) == 1:  # Unpacking an archive often adds a folder around it.
        return _recognise(inner[0], options)
    hint = f" If each of its folders is one, name one, such as {inner[0]}." if inner else ""
    raise UserError(
        f"{root} holds no data set. It needs a table (CSV, TSV, XLSX or JSON) with the columns image, mask "
        f"and text, or the folders images/ and masks/, or a published layout from docs/data.md.{hint}"
    )
