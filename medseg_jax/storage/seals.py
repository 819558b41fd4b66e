"""The one rule for results: a file is replaced only if it is our own unchanged result of the same job.

A seal says what a file came from, and has a hash of its bytes. PNG and NIfTI files carry theirs inside.
Any other file has a hidden one beside it. No seal spells a path or a prompt.
"""

import contextlib
import gzip
import io
import itertools
import re
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from etils import epath
from PIL import Image

from medseg_jax.errors import UserError
from medseg_jax.storage.files import write_atomically
from medseg_jax.storage.hashes import fingerprint

_DIGITS = 16
# Earlier releases wrote the name alone, or with a hash of the image's path.
_SEAL = re.compile(rb"medseg-jax(?: (?P<job>\w{16}) (?P<source>\w{16}) (?P<digest>\w{16})| (?P<path>\w{6}))?")
_CARRIERS = (".png", ".nii", ".nii.gz")
# A carrier's seal lies in these first bytes. In a PNG it follows the header, and a checksum follows it.
_HEAD_BYTES, _PNG_HEADER_BYTES, _CHECKSUM_BYTES = 400, 33, 4
_NOTHING, _UNKNOWN = "0" * _DIGITS, "unknown"


class Origin(NamedTuple):
    """Hashes of the job that makes a result, and of the one image and prompts that it answers, if any."""

    job: str
    source: str = _NOTHING

    @classmethod
    def of(cls, *job: object) -> "Origin":
        return cls(fingerprint(*job)[:_DIGITS])

    def answering(self, *source: object) -> "Origin":
        return self._replace(source=fingerprint(*source)[:_DIGITS])

    @property
    def has_source(self) -> bool:
        return self.source != _NOTHING

    def seal(self, digest: str = _NOTHING) -> str:
        return f"medseg-jax {self.job} {self.source} {digest}"


def origin_of(path: epath.Path) -> Origin | None:
    """What its seal says, whether or not the file has changed since."""
    if (seal := _seal_of(path)) is None:
        return None
    if seal["job"] is None:
        return Origin(_UNKNOWN, _UNKNOWN if seal["path"] else _NOTHING)
    return Origin(seal["job"].decode(), seal["source"].decode())


def difference(found: Origin, *origins: Origin) -> str | None:
    """Why a result that was `found` is of none of the `origins`, as the end of a sentence."""
    if found in origins:
        return None
    if found.job == _UNKNOWN:
        return "is a result of an earlier release, which kept no record of its job"
    if all(found.job != origin.job for origin in origins):
        return "is the result of another job (another command, model, data or settings)"
    return "is the result for another image or other prompts"


def objection(path: epath.Path, *origins: Origin) -> str | None:
    """Why `path` must stay, if it must. Without `origins`, any unchanged result may go."""
    if not path.exists():
        return None
    if (found := origin_of(path)) is None:
        return "exists and is not an earlier result that this release knows"
    if reason := difference(found, *(origins or [found])):
        return reason
    return None if _is_unchanged(path) else "has been changed since it was written"


def refusal(path: epath.Path, reason: str) -> UserError:
    return UserError(f"{path} {reason}. Choose another `out`, or move the earlier files away.")


def require_replaceable(path: epath.Path, *origins: Origin) -> None:
    if reason := objection(path, *origins):
        raise refusal(path, reason)


def remove_result(path: epath.Path, *origins: Origin) -> None:
    require_replaceable(path, *origins)
    path.unlink(missing_ok=True)
    _beside(path).unlink(missing_ok=True)


def write_result(path: epath.Path, content: bytes, origin: Origin) -> None:
    """For a format with no room for a seal. Wherever this is cut short, no file lacks its seal."""
    remove_result(path, origin)
    write_atomically(_beside(path), origin.seal(_digest(content)), durable=True)
    write_atomically(path, content, durable=True)


def renew_summary(path: epath.Path, content: bytes) -> None:
    """For what a run or study writes again whenever it goes on. To refuse there would keep it from ending."""
    if objection(path) and _read(path) != content:
        names = (path.with_name(f"{path.stem}-earlier-{n}{path.suffix}") for n in itertools.count(1))
        write_atomically(next(name for name in names if not name.exists()), path.read_bytes(), durable=True)
    write_atomically(_beside(path), Origin.of("summary").seal(_digest(content)))
    write_atomically(path, content)


def write_png(path: epath.Path, image: Image.Image, origin: Origin) -> None:
    image.save(plain := io.BytesIO(), "PNG", compress_level=1)
    header, rest = plain.getvalue()[:_PNG_HEADER_BYTES], plain.getvalue()[_PNG_HEADER_BYTES:]

    def encode(seal: str) -> bytes:
        text = f"Software\0{seal}".encode()
        chunk = b"tEXt" + text
        return b"".join(
            [header, struct.pack(">I", len(text)), chunk, struct.pack(">I", zlib.crc32(chunk)), rest]
        )

    _write_carrier(path, encode(origin.seal(_digest_around_seal(encode(origin.seal())))), origin)


def write_nifti(path: epath.Path, encode: Callable[[str], bytes], origin: Origin) -> None:
    """`encode` gives the uncompressed file, with a text as its description."""
    content = encode(origin.seal())
    content = content.replace(origin.seal().encode(), origin.seal(_digest_around_seal(content)).encode(), 1)
    _write_carrier(path, gzip.compress(content, 1, mtime=0) if _is_compressed(path) else content, origin)


def carries_seal(name: str) -> bool:
    return name.lower().endswith(_CARRIERS)


def _write_carrier(path: epath.Path, content: bytes, origin: Origin) -> None:
    require_replaceable(path, origin)  # Again: a long job leaves time to correct a mask.
    write_atomically(path, content)


def _seal_of(path: epath.Path) -> re.Match[bytes] | None:
    return _SEAL.search(_read(path if carries_seal(path.name) else _beside(path), _HEAD_BYTES))


def _is_unchanged(path: epath.Path) -> bool:
    seal, digest = _seal_of(path), _digest_around_seal if carries_seal(path.name) else _digest
    return seal is not None and seal["digest"] == digest(_read(path)).encode()


def _digest(*parts: bytes) -> str:
    return fingerprint(*parts)[:_DIGITS]


def _digest_around_seal(content: bytes) -> str:
    end = seal.end() if (seal := _SEAL.search(content, 0, _HEAD_BYTES)) else 0
    return _digest(content[: end - _DIGITS], content[end + _CHECKSUM_BYTES :])


def _read(path: epath.Path, size: int = -1) -> bytes:
    """Nothing, of a file that cannot be read."""
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if path.is_file():
            with path.open("rb") as file:
                return (gzip.GzipFile(fileobj=file) if _is_compressed(path) else file).read(size)
    return b""


def _is_compressed(path: epath.Path) -> bool:
    return path.name.lower().endswith(".gz")


def _beside(path: epath.Path) -> epath.Path:
    return path.with_name(f".{path.name}.seal")
