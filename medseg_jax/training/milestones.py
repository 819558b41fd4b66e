"""Validations and checkpoints, begun at their step and concluded while later steps run."""

import collections
import dataclasses
from collections.abc import Callable

from medseg_jax.evaluation.scoring import Scoring
from medseg_jax.runtime import cluster
from medseg_jax.training.recorder import STEPS_IN_FLIGHT, StepRecorder
from medseg_jax.training.step import TrainState

# A validation's masks are restored and measured during this many steps, before anything waits for them.
SCORING_STEPS = 16
_MOST_OPEN = 2


@dataclasses.dataclass(frozen=True)
class Milestone:
    """`state` is a snapshot. Without `must_save`, it is saved only if it proves the best."""

    step: int
    state: TrainState
    must_save: bool
    ends_epoch: bool = False
    scoring: Scoring | None = None


class Milestones:
    """Each is concluded in order, once its steps are logged and known to be finite.

    Concluding is a collective, so several processes do it a fixed number of steps later.
    """

    def __init__(self, recorder: StepRecorder, conclude: Callable[[Milestone], None]) -> None:
        self._recorder, self._conclude = recorder, conclude
        self._open: collections.deque[Milestone] = collections.deque()

    def add(self, milestone: Milestone) -> None:
        self._open.append(milestone)

    def conclude_ripe(self, step: int) -> None:
        while self._open and (len(self._open) > _MOST_OPEN or self._is_ripe(self._open[0], step)):
            self.conclude_up_to(self._open[0].step)

    def conclude_up_to(self, step: int) -> None:
        """Waits for them, if it has to."""
        while self._open and self._open[0].step <= step:
            self._recorder.wait(self._open[0].step)
            self._conclude(self._open.popleft())

    def _is_ripe(self, milestone: Milestone, step: int) -> bool:
        if step - milestone.step >= (SCORING_STEPS if milestone.scoring else STEPS_IN_FLIGHT):
            return True
        is_scored = milestone.scoring is None or milestone.scoring.is_done()
        return not cluster.is_shared() and self._recorder.logged_step >= milestone.step and is_scored
