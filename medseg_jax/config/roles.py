"""Which keys of a recipe may change when. Each key's `Role` stands in its annotation."""

import enum


class Occasion(enum.Flag):
    """When a recipe meets something that an earlier recipe made."""

    RESUME = enum.auto()
    INIT = enum.auto()  # A new run starts from a trained model.
    LOAD = enum.auto()  # A trained model predicts, or is scored or exported.


class Role(enum.Enum):
    """What a key decides."""

    ARCHITECTURE = enum.auto()  # What the weights mean. The default for `model` keys.
    TRAINING = enum.auto()  # How they are trained. The default for all others.
    USE = enum.auto()  # That, and how a trained model is used.
    LOCATION = enum.auto()  # Where something lies whose content is checked by its hash.
    MICRO_BATCH = enum.auto()  # Memory, and what a batch norm averages over.
    MACHINE = enum.auto()  # Speed and memory alone.

    def may_change(self, occasion: Occasion) -> bool:
        return occasion in _MAY_CHANGE[self]

    @property
    def shapes_result(self) -> bool:
        """Whether two runs that differ in such a key's value are two experiments."""
        return self not in (Role.LOCATION, Role.MACHINE)


_ALWAYS = Occasion.RESUME | Occasion.INIT | Occasion.LOAD
_MAY_CHANGE = {
    Role.ARCHITECTURE: Occasion(0),
    Role.TRAINING: Occasion.INIT,
    Role.USE: Occasion.INIT | Occasion.LOAD,
    Role.LOCATION: _ALWAYS,
    Role.MICRO_BATCH: _ALWAYS,
    Role.MACHINE: _ALWAYS,
}
