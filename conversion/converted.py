"""Writing the converted folder of an encoder. docs/conversion.md describes it."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from conversion.checkpoint import CONVERTED_VERSION
from conversion.json_files import write_json
from conversion.sources import (
    CONVERTED_DESCRIPTION,
    CONVERTED_WEIGHTS,
    OPEN_CLIP_CONFIG,
    PREPROCESSOR,
    TOKENIZER_FILES,
    Repository,
)
from conversion.tensor_files import write_tensors
from medseg_nn.masks import Tree


def write_descriptions(folder: Path, repository: Repository, config: Mapping[str, Any]) -> None:
    """All that a model needs beside its weights: settings, preprocessing and tokenizer."""
    folder.mkdir(exist_ok=True)
    write_json(folder / (OPEN_CLIP_CONFIG if config["model_type"] == "open_clip" else "config.json"), config)
    if preprocessor := repository.preprocessor():
        write_json(folder / PREPROCESSOR, preprocessor)
    for name in TOKENIZER_FILES:
        if (repository.folder / name).is_file():
            shutil.copyfile(repository.folder / name, folder / name)


def write_parameters(
    folder: Path, shapes: Tree, parameters: Iterable[tuple[str, np.ndarray]], origin: Mapping[str, Any]
) -> None:
    write_tensors(folder / CONVERTED_WEIGHTS, flatten_dict(shapes, sep="/"), parameters)
    write_json(folder / CONVERTED_DESCRIPTION, {"format_version": CONVERTED_VERSION, **origin})
