"""The patients that a run has met.

A short ID is found from its hash by trying, so the hashes stay out of the model, which gets passed on.
"""

from collections.abc import Collection, Mapping, Sequence

from etils import epath

from medseg_jax.data.groups import identity_of
from medseg_jax.data.pseudonyms import pseudonym, pseudonyms_of, read_secret
from medseg_jax.data.store import Example
from medseg_jax.storage.files import read_versioned_json, write_json
from medseg_jax.storage.hashes import fingerprint

# Under `train` and `val` the digests of image files, and under further keys what else a model has met.
Seen = Mapping[str, Collection[str]]
_FILE, _FORMAT_VERSION = "patients.json", 1
_KEYS = {"train": "train_patients", "val": "val_patients"}
# The digests of the secrets behind any pseudonym; and, in memory alone, this user's secret.
_SECRETS, _OWN = "secrets", "own_secret"


def write_patients(run: epath.Path, seen: Seen, splits: Mapping[str, Sequence[Example]]) -> None:
    """Those of `splits`, and those `seen` before."""
    content = {key: set(seen.get(key, ())) for key in (*_KEYS.values(), _SECRETS)}
    if names := pseudonyms_of(example.case.patient for split in _KEYS for example in splits[split]):
        content[_SECRETS].add(fingerprint(read_secret()))
    for split, key in _KEYS.items():
        identities = (names.get(each.case.patient or "") or identity_of(each) for each in splits[split])
        content[key].update(map(fingerprint, filter(None, identities)))
    write_json(run / _FILE, {"format_version": _FORMAT_VERSION} | {k: sorted(v) for k, v in content.items()})


def with_patients(seen: Seen, model: epath.Path | None) -> Seen:
    """Of the run that the `model`'s folder lies in, if it does."""
    if model is None or not (file := model.parent / _FILE).exists():
        return seen
    required = dict.fromkeys((*_KEYS.values(), _SECRETS), list[str])
    stored, secret = read_versioned_json(file, _FORMAT_VERSION, **required), read_secret()
    return {**seen, _OWN: [secret] if secret else [], **{key: stored[key] for key in required}}


def has_forgotten_patients(seen: Seen) -> bool:
    if _SECRETS not in seen:
        return bool(seen.get("train"))
    return bool(set(seen[_SECRETS]) - set(map(fingerprint, seen[_OWN])))


def met_patients(identities: Collection[str], seen: Seen, split: str) -> set[str]:
    known = set(seen.get(_KEYS[split], ()))

    def names(identity: str) -> list[str]:
        return [identity, *(pseudonym(identity, secret) for secret in seen.get(_OWN, ()))]

    return {each for each in identities if not known.isdisjoint(map(fingerprint, names(each)))}
