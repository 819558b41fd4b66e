"""The rehearsal: a GPU's rows on a CPU, in bfloat16 as there, but tiny and with interpreted kernels.

`on_gpu --rehearse` asks for it. It shows that the rows run, and nothing about their speed.
"""

import os

from medseg_jax.models.registry import load_recipe
from medseg_jax.runtime.kernels import choice, trial

REHEARSING = os.environ.get("MEDSEG_REHEARSAL") == "1"
_AN_HOUR = 3600
_SMALL = {"train.batch_size": 2, "model.precision": "bfloat16"}
# At 96 pixels SAM has 144 tokens, enough for the attention kernel.
_TINY = {"l3seg": {"model.image_size": 64}, "vilmedsam": {"model.image_size": 96, "model.sam": "random-tiny"}}


def _trial_that_right_kernels_win(*arguments):
    """They are what a GPU should run, and the interpreter would always lose."""
    outcomes = trial.try_out(*arguments)
    return outcomes | {"portable": outcomes["portable"]._replace(seconds=_AN_HOUR)}


if REHEARSING:
    choice.backends_on = lambda _, dtype: ["triton"] if dtype.itemsize == 2 else []
    choice.try_out = _trial_that_right_kernels_win


def tiny_recipe(family, settings):
    return load_recipe(f"{family}-tiny", settings | _TINY[family])


def sized_recipe(family, settings):
    """The paper's recipe with these settings or, in a rehearsal, the tiny one."""
    return tiny_recipe(family, settings | _SMALL) if REHEARSING else load_recipe(family, settings)
