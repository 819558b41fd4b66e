"""What a user can ask of a layout."""

import dataclasses

from etils import epath

from medseg_jax.data.formats.intensity import Window
from medseg_jax.data.problems import Problems
from medseg_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Options:
    """The settings of the `data` section that shape cases, and where bad files are reported."""

    level: str
    label: str | None
    window: Window | None
    problems: Problems
    ignore: str | None = None

    def require_level(self, root: epath.Path, *levels: str) -> None:
        if self.level not in levels:
            raise UserError(
                f"{root} has no prompt level {self.level}. Set data.prompts to {' or '.join(levels)}."
            )
