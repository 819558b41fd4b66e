"""What `model.json` and `export.json` must hold, checked once as they are read."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import pydantic
from pydantic import Field, FiniteFloat, PositiveInt

from conversion.errors import ConversionError
from conversion.trained import FAMILIES, Architecture

_ByChannel = FiniteFloat | Annotated[list[FiniteFloat], Field(min_length=1, max_length=3)]


class Schema(pydantic.BaseModel):
    """Further keys pass."""

    model_config = pydantic.ConfigDict(strict=True, defer_build=True)


class BaseRecord(Schema):
    source: str
    revision: str | None
    sha256: str
    registered: bool = False


class Network(Schema):
    architecture: dict[str, Any]
    preprocessing: dict[str, Any]
    bases: dict[str, BaseRecord]


class _Family(Schema):
    family: str


class _Folders(Schema):
    folders: list[dict[str, Any]]


class _Recipe(Schema):
    model: _Family
    data: _Folders


class _Seen(Schema):
    model_config = pydantic.ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, list[str]] = Field(init=False)

    train: list[str]
    val: list[str]


class Training(Schema):
    """Of the recipe, only what it takes to find the recipe's own schema."""

    recipe: _Recipe
    seen: _Seen


class _Checksums(Schema):
    checksums: dict[str, str]
    checksum_of_keys: int


class _Preprocessing(Schema):
    size: PositiveInt
    mean: _ByChannel
    std: _ByChannel


def check_description(content: Mapping[str, Any], schema: type[Schema], file: object, remedy: str) -> None:
    """From version 2 on it has checksums too, one of which notices a lost key that has a default."""
    has_checksums = content["format_version"] > 1
    try:
        for each in (schema, _Checksums) if has_checksums else (schema,):
            each.model_validate(content)
    except pydantic.ValidationError as error:
        raise _damaged(file, error, remedy) from error
    if has_checksums and content["checksum_of_keys"] != _checksum_of_keys(content):
        raise ConversionError(f"{file} is damaged: a key was removed, added or renamed. {remedy}")


def check_network(family: str, network: Mapping[str, Any], file: object, remedy: str) -> None:
    """A `Network` of one of the papers. Other families keep there what they like."""
    if family in FAMILIES:
        try:
            _Preprocessing.model_validate(network["preprocessing"])
            Architecture.described_by(family, network)
        except pydantic.ValidationError as error:
            raise _damaged(file, error, remedy) from error
        except ZeroDivisionError as error:
            raise ConversionError(f"{file} is damaged: its architecture has a size of 0. {remedy}") from error


def with_checksums(content: Mapping[str, Any], checksums: Mapping[str, str]) -> dict[str, Any]:
    """`checksums` are those of the folder's other files, by name."""
    whole = {**content, "checksums": dict(checksums), "checksum_of_keys": 0}
    return whole | {"checksum_of_keys": _checksum_of_keys(json.loads(json.dumps(whole)))}


def _checksum_of_keys(content: Mapping[str, Any]) -> int:
    def keys(node: Any, path: str) -> Iterator[str]:
        for key, value in node.items() if isinstance(node, dict) else ():
            yield f"{path}/{key}"
            yield from keys(value, f"{path}/{key}")

    return zlib.crc32(json.dumps(sorted(keys(content, ""))).encode())


def _damaged(file: object, error: pydantic.ValidationError, remedy: str) -> ConversionError:
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"])) or "architecture"
    fault = "is missing" if first["type"] == "missing" else "has a wrong value"
    return ConversionError(f"{file} is damaged: {key} {fault}. {remedy}")
