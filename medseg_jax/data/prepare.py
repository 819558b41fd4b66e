"""`medseg data prepare`."""

import contextlib
import re
import typing
import unicodedata
from collections.abc import Mapping
from typing import Any

from etils import epath

from medseg_jax.config.recipes import data_settings
from medseg_jax.config.settings import DataSettings, Folder, PromptLevel
from medseg_jax.data.layouts import DataSet, read_cases, read_data_set
from medseg_jax.data.problems import Problems
from medseg_jax.data.scales import with_scale
from medseg_jax.data.tfds.writing import VERSION, PreparedDataSet
from medseg_jax.errors import UserError
from medseg_jax.storage.files import PathLike, absolute, is_vacant

_PUBLISHED = {"BUSI": "busi", "ISIC": "isic", "COVID-QU-Ex": "covid_qu_ex", "chest CT": "chest_ct"}


def prepare_data(source: str, out: PathLike, overrides: Mapping[str, Any]) -> tuple[int, epath.Path]:
    """Write `out/name/version`, whole or not at all. Returns the number of images, and that folder."""
    settings, folder = data_settings(overrides), Folder(path=source)
    data = read_data_set(folder, settings, Problems())
    if data.layout == "TFDS":
        raise UserError(f"{source} is a TFDS data set already. Give it to --data as it is.")
    name = _PUBLISHED.get(data.layout) or _tfds_name(absolute(source))
    target = absolute(out) / name / VERSION
    if not is_vacant(target):
        raise UserError(f"{target} exists. Delete it, or choose another --out.")

    prompts = _prompts_by_level(folder, settings, data)
    PreparedDataSet(name, with_scale(data.cases), prompts, settings, absolute(out)).write()
    return len(data.cases), target


def _tfds_name(source: epath.Path) -> str:
    """TFDS takes lower-case ASCII words that begin with a letter."""
    plain = unicodedata.normalize("NFKD", source.name if source.is_dir() else source.stem)
    name = "_".join(re.findall("[a-z0-9]+", plain.encode("ascii", "ignore").decode().lower()))
    return name if name[:1].isalpha() else f"data_{name}".rstrip("_")


def _prompts_by_level(
    folder: Folder, settings: DataSettings, data: DataSet
) -> dict[str, list[tuple[str, ...]]]:
    """Every level that the source offers, since one model wants the sentence and the other the word."""
    prompts: dict[str, list[tuple[str, ...]]] = {settings.prompts: [case.prompts for case in data.cases]}
    for level in typing.get_args(PromptLevel):
        if level not in prompts and (data.layout == "medvlsm" or not re.fullmatch(r"p\d", level)):
            with contextlib.suppress(UserError):
                cases = read_cases(folder.model_copy(update={"prompts": level}), settings)
                if [case.name for case in cases] == [case.name for case in data.cases]:
                    prompts[level] = [case.prompts for case in cases]
    return prompts
