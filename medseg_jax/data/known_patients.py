"""The patients that a run has met.

A short ID is found from its hash by trying. So the hashes stay out of the model, which gets passed on, and
those of DICOM IDs are keyed with a secret that stays with the user.
"""

import contextlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import platformdirs
from etils import epath

from medseg_jax.data.groups import identity_of
from medseg_jax.data.patients import Patient
from medseg_jax.data.store import Example
from medseg_jax.storage.files import read_versioned_json, write_json
from medseg_jax.storage.hashes import fingerprint

# Under `train` and `val` the digests of image files, and under further keys what else a model has met.
Seen = Mapping[str, Collection[str]]
_FILE, _FORMAT_VERSION = "patients.json", 1
_KEYS = {"train": "train_patients", "val": "val_patients"}
# The digests of the secrets that keyed any hash; and, in memory alone, this user's if it is one of them.
_SECRETS, _OWN = "secrets", "own_secret"


def write_patients(run: epath.Path, seen: Seen, splits: Mapping[str, Sequence[Example]]) -> None:
    """Those of `splits`, and those `seen` before."""
    content, secret = {key: set(seen.get(key, ())) for key in (*_KEYS.values(), _SECRETS)}, None
    for name, key in _KEYS.items():
        for example in splits[name]:
            if not (identity := identity_of(example)):
                continue
            is_shown = identity == Patient(str(example.case.patient)).identity
            if not is_shown and not secret:
                content[_SECRETS].add(fingerprint(secret := _read_secret() or _make_secret()))
            content[key].add(_hashed(identity, None if is_shown else secret))
    write_json(run / _FILE, {"format_version": _FORMAT_VERSION} | {k: sorted(v) for k, v in content.items()})


def with_patients(seen: Seen, model: epath.Path | None) -> Seen:
    """Of the run that the `model`'s folder lies in, if it does."""
    if model is None or not (file := model.parent / _FILE).exists():
        return seen
    required = dict.fromkeys((*_KEYS.values(), _SECRETS), list[str])
    stored, secret = read_versioned_json(file, _FORMAT_VERSION, **required), _read_secret()
    own = [secret] if secret and fingerprint(secret) in stored[_SECRETS] else []
    return {**seen, _OWN: own, **{key: stored[key] for key in required}}


def has_forgotten_patients(seen: Seen) -> bool:
    return len(seen[_SECRETS]) > len(seen[_OWN]) if _SECRETS in seen else bool(seen.get("train"))


def met_patients(identities: Collection[str], seen: Seen, split: str) -> set[str]:
    known, keys = set(seen.get(_KEYS[split], ())), [None, *seen.get(_OWN, ())]
    return {each for each in identities if any(_hashed(each, secret) in known for secret in keys)}


def _hashed(identity: str, secret: str | None) -> str:
    return hmac.digest((secret or "").encode(), identity.encode(), "sha256")[:16].hex()


def _secret_file() -> Path:
    return Path(platformdirs.user_state_dir("medseg-jax"), "secret")


def _read_secret() -> str | None:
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
    return _read_secret() or secret
