"""Endings that a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the input. The message names the file or key at fault, and the remedy.

    Messages put an argument in backticks, as in `out` or `data.label=2`. The command shows its flag there.
    """


class Interrupted(SystemExit):
    """Training stopped on a signal, with its state saved. Uncaught, it exits with that signal's status."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.step = step


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice nearest to a mistyped `word`."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(choices)}."
