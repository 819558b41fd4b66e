"""What is wrong with a data set: the first thing ends a job, whereas `medseg data check` wants them all."""

import contextlib
import dataclasses
from collections.abc import Iterator

from medseg_jax.errors import UserError


@dataclasses.dataclass
class Problems:
    collect: bool = False
    found: list[str] = dataclasses.field(default_factory=list)

    def report(self, message: str) -> None:
        if not self.collect:
            raise UserError(message)
        self.found.append(message)

    def remark(self, message: str) -> None:
        """For what a check should show, but is no reason to stop a job."""
        if self.collect:
            self.found.append(message)

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """While collecting, a mistake ends only this block."""
        try:
            yield
        except UserError as error:
            if not self.collect:
                raise
            self.found.append(str(error))
