"""Each kernel against its plain form, at every layer shape of the papers' recipes."""

import dataclasses
import sys

import jax

from benchmarks.race import DTYPE, describe_machine
from benchmarks.rehearsal import sized_recipe
from medseg_jax.models.registry import outline_model, this_machine
from medseg_jax.runtime.kernels import choice
from medseg_jax.runtime.kernels.cases import KernelCase
from medseg_jax.runtime.kernels.trial import try_out


@dataclasses.dataclass(frozen=True)
class ForwardOnly:
    """The case as in inference: no gradient is taken."""

    case: KernelCase

    def operands(self, dtype):
        return {name: each._replace(varies=False) for name, each in self.case.operands(dtype).items()}

    def __call__(self, backend, /, **operands):
        return self.case(backend, **operands)


def cases_of(recipe):
    """Those that the model asks a machine to choose by."""
    cases = []

    def note(operations, _):
        cases.extend(case for each in operations.values() for case in each)
        return "portable"

    outline_model(recipe, this_machine(recipe)._replace(choose_backends=note))
    return cases


def compare(options):
    offered = choice.backends_on(jax.local_devices()[0], DTYPE)
    print(f"Times, and each kernel's largest relative error; {describe_machine()}", flush=True)
    if not offered:
        print("There are no kernels for this device.")
        return
    cases = [case for family in ("l3seg", "vilmedsam") for case in cases_of(sized_recipe(family, {}))]
    contested = {case: backends for case in cases if (backends := choice.candidates([case], offered))}
    faults = 0
    for title, form in (("Forward and backward", lambda case: case), ("Forward", ForwardOnly)):
        print(f"\n{title}")
        for case, backends in contested.items():
            outcomes = try_out([form(case)], backends, DTYPE)
            plain = outcomes.pop("portable").seconds
            kernels = (f"{backend} {_describe(outcome, plain)}" for backend, outcome in outcomes.items())
            print(f"{case}\n    plain {1e3 * plain:.3f} ms; {'; '.join(kernels)}", flush=True)
            # A library may refuse a shape on some cards. Our own kernels must take them all.
            faults += "triton" in outcomes and bool(outcomes["triton"].fault)
    if faults:
        sys.exit(f"Our kernels failed {faults} of these trials.")


def _describe(outcome, plain_seconds):
    if outcome.fault:
        return f"FAILED: {outcome.fault}"
    return (
        f"{1e3 * outcome.seconds:.3f} ms, {plain_seconds / outcome.seconds:.2f}×, error {outcome.error:.1e}"
    )
