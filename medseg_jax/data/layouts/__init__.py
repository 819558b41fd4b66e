"""Recognising a data folder's layout and reading its cases."""

import dataclasses

from medseg_jax.data.case import Case
from medseg_jax.data.layouts.busi import read_busi
from medseg_jax.data.layouts.medvlsm import read_medvlsm
from medseg_jax.data.layouts.own import read_paired_folders, read_table_of_cases
from medseg_jax.data.layouts.qata import read_qata
from medseg_jax.errors import UserError
from medseg_jax.files import absolute
from medseg_jax.settings import DataSettings, Folder

# The most specific first. Each returns None for a folder that is not its own.
_READERS = (read_medvlsm, read_qata, read_table_of_cases, read_busi, read_paired_folders)


def read_cases(folder: Folder, defaults: DataSettings) -> list[Case]:
    root = absolute(folder.path)
    if not root.exists():
        raise UserError(f"The data folder {root} does not exist.")
    level, label = folder.prompts or defaults.prompts, folder.label or defaults.label
    cases = next(filter(None, (read(root, level) for read in _READERS)), None)
    if cases is None:
        raise UserError(
            f"{root} holds no data set. It needs a table (CSV, TSV or XLSX) with the columns image, mask and "
            "text, or the folders images/ and masks/, or the layout of BUSI, Kvasir-SEG or QaTa-COV19."
        )
    text = defaults.text if folder.text is None else folder.text
    return [
        dataclasses.replace(case, label=label, prompts=case.prompts if text is None else (text,))
        for case in cases
    ]
