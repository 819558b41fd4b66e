"""Names for DICOM patients that may be stored.

A short ID is found from its hash by trying, so these are keyed with a secret that stays with the user.
"""

import contextlib
import hmac
import os
import re
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from medseg_jax.data.patients import Patient

# Letters alone, since a `Patient` reads digits as numbers.
_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_PSEUDONYM = re.compile("[a-p]{32}")


def pseudonyms_of(patients: Iterable[str | None]) -> dict[str, str]:
    """For those whose name is not their ID. It is the same in each of the user's data sets."""
    hidden = {each for each in patients if isinstance(each, Patient) and each != Patient(str(each))}
    hidden = {each for each in hidden if not _PSEUDONYM.fullmatch(each.identity)}  # From prepared data.
    secret = (read_secret() or _make_secret()) if hidden else ""
    return {each: pseudonym(each.identity, secret) for each in hidden}


def pseudonym(identity: str, secret: str) -> str:
    return hmac.digest(secret.encode(), identity.encode(), "sha256")[:16].hex().translate(_AS_LETTERS)


def _secret_file() -> Path:
    return Path(platformdirs.user_state_dir("medseg-jax"), "secret")


def read_secret() -> str | None:
    with contextlib.suppress(OSError):
        return _secret_file().read_text()
    return None


def _make_secret() -> str:
    """Of jobs that start together, the first one's counts. Without a home to write in, it is forgotten."""
    secret, file = secrets.token_hex(32), _secret_file()
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as private:
            print(secret, end="", file=private, flush=True)
            os.link(private.name, file)
    return read_secret() or secret
