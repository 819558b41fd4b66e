"""`study`."""


def study() -> None:
    raise NotImplementedError
