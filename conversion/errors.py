"""The one error that this package raises for a model it cannot load."""


class ConversionError(ValueError):
    """A model cannot be found, read or matched to its architecture. The message names the cause."""
