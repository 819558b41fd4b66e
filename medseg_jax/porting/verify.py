"""The result of `medseg convert --verify`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from medseg_jax.errors import UserError

if TYPE_CHECKING:
    from conversion.twins.verification import LayerError


def print_errors(errors: Sequence["LayerError"]) -> None:
    """Print the table, and fail if a layer departs."""
    width = max(len(each.layer) for each in errors)
    print(f"{'layer':<{width}}  relative error")
    for each in errors:
        print(f"{each.layer:<{width}}  {each.error:.1e}{'  departs' if each.departs else ''}")
    if first := next((each for each in errors if each.departs), None):
        raise UserError(
            f"JAX first departs from PyTorch at {first.layer}: the relative error is {first.error:.1e}, and "
            f"the limit {first.tolerance:.0e}. Nothing was written."
        )
    print(f"All {len(errors)} layers agree. The largest error is {max(each.error for each in errors):.1e}.")
