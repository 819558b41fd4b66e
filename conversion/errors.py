"""The one error that this package raises for a model it cannot load."""


class ConversionError(ValueError):
    """A model cannot be found, read or matched to its architecture. The message names the cause."""


class UnknownModelError(ConversionError):
    """A configuration names an architecture that no family loads, which is `model_type`."""

    def __init__(self, message: str, model_type: str = "") -> None:
        super().__init__(message)
        self.model_type = model_type
