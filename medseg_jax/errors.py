"""Endings that a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """The message names the file or key at fault, and the remedy."""


class Interrupted(Exception):
    """Training stopped on a signal, with its state saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Stopped and saved at step {step}. Run the same command to resume.")
        self.signal_number = signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice nearest to a mistyped `word`."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(choices)}."
