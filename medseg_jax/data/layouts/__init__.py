"""Recognising a data folder's layout and reading its cases."""

import dataclasses

from medseg_jax.data.case import Case
from medseg_jax.data.layouts.busi import read_busi
from medseg_jax.data.layouts.chest_ct import read_chest_ct
from medseg_jax.data.layouts.covid_qu_ex import read_covid_qu_ex
from medseg_jax.data.layouts.folders import MAP_FOLDER, attribution_of, read_paired_folders
from medseg_jax.data.layouts.isic import read_isic
from medseg_jax.data.layouts.medvlsm import read_medvlsm
from medseg_jax.data.layouts.options import Options
from medseg_jax.data.layouts.qata import read_qata
from medseg_jax.data.layouts.split_folders import read_split_folders
from medseg_jax.data.layouts.table import read_table_of_cases
from medseg_jax.data.lookup import ImageFinder
from medseg_jax.data.tables import clean_text
from medseg_jax.errors import UserError
from medseg_jax.files import absolute
from medseg_jax.settings import DataSettings, Folder

# The most specific first. Each finds no cases in a folder that is not its own.
_READERS = (
    read_medvlsm,
    read_qata,
    read_covid_qu_ex,
    read_chest_ct,
    read_table_of_cases,
    read_split_folders,
    read_busi,
    read_isic,
    read_paired_folders,
)


def read_cases(folder: Folder, defaults: DataSettings) -> list[Case]:
    root = absolute(folder.path)
    if not root.exists():
        raise UserError(f"The data folder {root} does not exist.")
    options = Options(folder.prompts or defaults.prompts, folder.label or defaults.label)
    cases = next(filter(None, (read(root, options) for read in _READERS)), None)
    if cases is None:
        raise UserError(
            f"{root} holds no data set. It needs a table (CSV, TSV or XLSX) with the columns image, mask and "
            "text, or the folders images/ and masks/, or one of the published layouts in docs/data.md."
        )
    text = defaults.text if folder.text is None else folder.text
    finder = ImageFinder()
    cases = [
        dataclasses.replace(
            case,
            prompts=case.prompts if text is None else (clean_text(text),),
            attribution=attribution_of(case.image, finder),
            bottleneck=(folder.beta, folder.sigma, folder.layer),
        )
        for case in cases
    ]
    with_maps = {case.image.parent for case in cases if case.attribution}
    if lacking := [case.image for case in cases if not case.attribution and case.image.parent in with_maps]:
        raise UserError(
            f"{lacking[0]} has no map of the same name in {lacking[0].parent.parent / MAP_FOLDER}."
        )
    return cases
