"""How near a boundary must be to count for the normalised surface distance. Light enough for `--help`."""

import math
import numbers

from medseg_jax.errors import UserError

DEFAULT_TOLERANCE = 2.0


def check_tolerance(tolerance: float) -> None:
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise UserError(f"`tolerance` cannot be {tolerance}. Give a distance of 0 or more.")
