"""Paths whose last part may be a symbolic link that matters."""

import os

from etils import epath

from medseg_jax.storage.files import PathLike, absolute


def data_path(path: PathLike) -> epath.Path:
    """Like `absolute`, except that a link to a table stays where it is, beside the images that it names."""
    resolved, (folder, name) = absolute(path), os.path.split(path)
    return absolute(folder or ".") / name if os.path.isfile(resolved) and name else resolved
