"""From a recipe's data folders to cases."""

from collections.abc import Sequence

from medseg_jax.data.case import Case
from medseg_jax.data.layouts import read_cases
from medseg_jax.errors import UserError
from medseg_jax.models.protocol import Model
from medseg_jax.settings import DataSettings


def read_folders(settings: DataSettings) -> list[list[Case]]:
    return [read_cases(folder, settings) for folder in settings.folders]


def require_prompts(cases: Sequence[Case], model: Model) -> None:
    if silent := [case.image for case in cases if model.reads_prompt(case) and not case.prompts]:
        others = f", nor have {len(silent) - 1} other images" if len(silent) > 1 else ""
        raise UserError(
            f"{silent[0]} has no prompt{others}. Give each one in a table with the columns image and text, "
            "or give one for all with --set data.text=..."
        )
