"""Finding a model's files, in a local folder or on the Hugging Face Hub."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path

from conversion.errors import ConversionError
from conversion.tensor_files import read_json, shards_of

_OPEN_CLIP_CONFIG = "open_clip_config.json"
_CONFIGS = ["config.json", _OPEN_CLIP_CONFIG]
_DESCRIPTIONS = [*_CONFIGS, "preprocessor_config.json", "*token*.json", "vocab.*", "merges.txt"]
# In order of preference; only one format is downloaded.
_WEIGHTS = {
    "model.safetensors": "model*.safetensors*",
    "pytorch_model.bin": "pytorch_model*.bin*",
    "open_clip_pytorch_model.bin": "open_clip_pytorch_model.bin",
}


class DownloadError(ConversionError):
    """A model is neither a local folder nor to be had from the hub."""

    def __init__(self, name: str, reason: str) -> None:
        self.problem = f"{name} is not a local folder and could not be downloaded ({reason})."
        super().__init__(
            f"{self.problem} On a machine that reaches the hub, run `hf download {name} --local-dir FOLDER`, "
            "then give that folder in place of the name."
        )


@dataclasses.dataclass(frozen=True)
class Repository:
    """A local folder in the Hugging Face layout. `revision` is its commit, if it came from the hub."""

    folder: Path
    revision: str | None = None

    def config_file(self) -> Path:
        if (found := _config_file(self.folder)) is None:
            raise ConversionError(
                f"{self.folder} has no config.json. Give the folder of a Hugging Face model."
            )
        return found

    def config(self) -> dict:
        """The model's settings. OpenCLIP's files name no `model_type`, so theirs is given as `open_clip`."""
        file = self.config_file()
        return read_json(file) | ({"model_type": "open_clip"} if file.name == _OPEN_CLIP_CONFIG else {})

    def weights(self) -> Path:
        if (found := _complete_weights(self.folder)) is None:
            raise ConversionError(
                f"{self.folder} has neither {' nor '.join(_WEIGHTS)}, nor all their shards."
            )
        return found


def _config_file(folder: Path) -> Path | None:
    return next((folder / name for name in _CONFIGS if (folder / name).is_file()), None)


def _complete_weights(folder: Path) -> Path | None:
    for name in _WEIGHTS:
        whole, index = folder / name, folder / f"{name}.index.json"
        if whole.is_file():
            return whole
        if index.is_file() and all(shard.is_file() for shard in shards_of(index)):
            return index
    return None


def fetch(source: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True) -> Repository:
    """The folder that `source` names, or else that hub model, downloaded unless it is in the hub's cache."""
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_dir():
        return Repository(path.resolve())
    if path.is_file():
        raise ConversionError(f"{name} is a file. Give the folder that holds it and its config.json.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ConversionError(f"The model folder {name} does not exist.")
    if weights:
        attempts = [[*_DESCRIPTIONS, pattern] for pattern in _WEIGHTS.values()]
        folder = _download(name, revision, attempts, _complete_weights)
    else:
        folder = _download(name, revision, [_DESCRIPTIONS], _config_file)
    return Repository(folder, revision=folder.name)


def _download(
    name: str, revision: str | None, attempts: list[list[str]], suffices: Callable[[Path], object]
) -> Path:
    import huggingface_hub  # Slow to import, and local folders do without it.

    for config in _CONFIGS:
        cached = huggingface_hub.try_to_load_from_cache(name, config, revision=revision)
        if isinstance(cached, str) and suffices(Path(cached).parent):
            return Path(cached).parent
    for patterns in attempts:
        try:
            folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The hub's client passes on the errors of its HTTP libraries.
            raise DownloadError(name, str(error).strip().partition("\n")[0].rstrip(".")[:200]) from error
        if suffices(folder):
            break
    return folder
