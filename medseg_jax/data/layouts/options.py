"""What a user can ask of a layout."""

import dataclasses

from etils import epath

from medseg_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Options:
    """The settings `data.prompts` and `data.label`."""

    level: str
    label: str | None

    def require_level(self, root: epath.Path, *levels: str) -> None:
        if self.level not in levels:
            raise UserError(
                f"{root} has no prompt level {self.level}. Set data.prompts to {' or '.join(levels)}."
            )
