"""The converted folder of an encoder. docs/conversion.md describes it."""

import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from conversion.checksums import checksums, require_unchanged
from conversion.errors import ConversionError
from conversion.json_files import read_json, write_json
from conversion.sources import (
    CONVERTED_DESCRIPTION,
    CONVERTED_WEIGHTS,
    OPEN_CLIP_CONFIG,
    PREPROCESSOR,
    TOKENIZER_FILES,
    VOCABULARIES,
    Repository,
)
from conversion.tensor_files import write_tensors
from medseg_nn.masks import Tree

_VERSION = 2
_FILES = [CONVERTED_WEIGHTS, "config.json", OPEN_CLIP_CONFIG, PREPROCESSOR, *TOKENIZER_FILES]
_TOKENIZER_CONFIG = "tokenizer_config.json"
_ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\)[^/]")
_REMEDY = "Copy the whole folder again, or convert its source again."


def write_descriptions(folder: Path, repository: Repository, config: Mapping[str, Any]) -> None:
    """All that a model needs beside its weights: settings, preprocessing and tokenizer."""
    write_settings(folder, repository, config)
    copy_tokenizer(repository.folder, folder)


def write_settings(folder: Path, repository: Repository, config: Mapping[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    name = OPEN_CLIP_CONFIG if config["model_type"] == "open_clip" else "config.json"
    write_json(folder / name, _without_paths(config))
    if preprocessor := repository.preprocessor():
        write_json(folder / PREPROCESSOR, _without_paths(preprocessor))


def copy_tokenizer(source: Path, folder: Path) -> None:
    for name in TOKENIZER_FILES:
        if name == _TOKENIZER_CONFIG and (source / name).is_file():
            # What lies deeper are tokens, which may look like anything.
            settings = read_json(source / name).items()
            write_json(folder / name, {key: value for key, value in settings if not _is_path(key, value)})
        elif (source / name).is_file():
            shutil.copyfile(source / name, folder / name)


def write_parameters(
    folder: Path, shapes: Tree, parameters: Iterable[tuple[str, np.ndarray]], origin: Mapping[str, Any]
) -> None:
    """The last step, which records the checksums of all the folder's files."""
    write_tensors(folder / CONVERTED_WEIGHTS, flatten_dict(shapes, sep="/"), parameters)
    description = {"format_version": _VERSION, **_without_paths(origin), "sha256": checksums(folder, _FILES)}
    write_json(folder / CONVERTED_DESCRIPTION, description)


def require_intact(folder: Path) -> None:
    if not (file := folder / CONVERTED_DESCRIPTION).is_file():
        raise ConversionError(f"{file} is missing. {_REMEDY}")
    description = read_json(file, _VERSION)
    if description["format_version"] == 1:  # It has no checksums.
        return
    stored = description.get("sha256")
    if not isinstance(stored, dict) or CONVERTED_WEIGHTS not in stored or stored.keys() - set(_FILES):
        raise ConversionError(f"{file} is damaged: it lacks the sha256 of the folder's files. {_REMEDY}")
    # A tokenizer may be added where there was none, but no file may override the one that there is.
    require_unchanged(folder, stored, _REMEDY, TOKENIZER_FILES if stored.keys() & VOCABULARIES else ())


def _is_path(key: str, value: Any) -> bool:
    return key.endswith("name_or_path") or (isinstance(value, str) and bool(_ABSOLUTE_PATH.match(value)))


def _without_paths(value: Any) -> Any:
    """Libraries note where they loaded a model from, and a path can name a ward or a patient."""
    if isinstance(value, Mapping):
        return {key: _without_paths(each) for key, each in value.items() if not _is_path(key, each)}
    if isinstance(value, list):
        return [_without_paths(each) for each in value if not _is_path("", each)]
    return value
