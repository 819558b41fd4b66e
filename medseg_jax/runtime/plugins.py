"""Files of the user's own that register parts, for the command."""

import importlib
import os
import sys
from pathlib import Path

from medseg_jax.errors import UserError


def import_plugins() -> None:
    """Those in MEDSEG_PLUGINS: Python files or module names, separated by commas."""
    for name in filter(None, map(str.strip, os.environ.get("MEDSEG_PLUGINS", "").split(","))):
        module = name
        if name.endswith(".py"):
            file = Path(name).expanduser().resolve()
            sys.path.insert(0, str(file.parent))  # As for a script, so that it finds its neighbours.
            module = file.stem
        try:
            found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise UserError(f"MEDSEG_PLUGINS names {name}, which does not exist.") from None
        if name.endswith(".py") and found.__file__ != str(file):
            raise UserError(f"MEDSEG_PLUGINS names {name}, but another module is called {module}. Rename it.")
