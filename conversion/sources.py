"""Finding a model's files, in a local folder or on the Hugging Face Hub."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conversion.configuration import refuse_unsupported
from conversion.errors import ConversionError
from conversion.json_files import read_json
from conversion.tensor_files import shards_of

OPEN_CLIP_CONFIG, PREPROCESSOR = "open_clip_config.json", "preprocessor_config.json"
CONVERTED_DESCRIPTION, CONVERTED_WEIGHTS = "conversion.json", "flax_model.safetensors"
VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json"]
TOKENIZER_FILES = [
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
_CONFIGS = ["config.json", OPEN_CLIP_CONFIG]
_DESCRIPTIONS = [*_CONFIGS, PREPROCESSOR, CONVERTED_DESCRIPTION, *TOKENIZER_FILES]
# In order of preference; only one format is downloaded.
_WEIGHTS = {
    "model.safetensors": "model*.safetensors*",
    "pytorch_model.bin": "pytorch_model*.bin*",
    "open_clip_model.safetensors": "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_pytorch_model.bin",
    CONVERTED_WEIGHTS: CONVERTED_WEIGHTS,
}
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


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
    """A local folder in the Hugging Face layout. `revision` is its commit, if it came from the hub.

    `file` is the weights file in it, if the user named one.
    """

    folder: Path
    revision: str | None = None
    file: Path | None = None

    @property
    def path(self) -> Path:
        return self.file or self.folder

    def config_file(self) -> Path | None:
        return _config_file(self.folder)

    def config(self) -> dict[str, Any]:
        """The settings stated, if any. OpenCLIP's files name no `model_type`, so theirs is `open_clip`."""
        if (file := self.config_file()) is None:
            return {}
        return read_json(file) | ({"model_type": "open_clip"} if file.name == OPEN_CLIP_CONFIG else {})

    def preprocessor(self) -> dict[str, Any]:
        """What is stated of the images' preparation, under Hugging Face's keys."""
        if (self.folder / PREPROCESSOR).is_file():
            return read_json(self.folder / PREPROCESSOR)
        stated = self.config().get("pretrained_cfg") or self.config().get("preprocess_cfg", {})
        return {f"image_{name}": stated[name] for name in ("mean", "std") if name in stated}

    def weights(self) -> Path:
        if (found := self.file or _complete_weights(self.folder)) is None:
            raise ConversionError(
                f"{self.folder} has neither model.safetensors nor pytorch_model.bin, nor all their shards. "
                "If its weights have another name, give that file."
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
    """The folder or file that `source` names, or else that hub model, downloaded unless it is cached.

    No weights are downloaded for a model whose settings show that it would not load.
    """
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_dir():
        return Repository(path.resolve())
    if path.is_file():
        # In the hub's cache the file is a link, and its descriptions lie beside the link.
        folder = path.parent.resolve()
        return Repository(folder, file=folder / path.name)
    if name.endswith(_WEIGHT_SUFFIXES) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ConversionError(f"The model folder or file {name} does not exist.")
    if not weights or not _cached(name, revision, _complete_weights):
        folder = _download(name, revision, [_DESCRIPTIONS], _config_file)
        described = Repository(folder, revision=folder.name)
        # Without a `model_type`, as in `timm`'s repositories, only the weights tell the architecture.
        if not weights and "model_type" in described.config():
            return described
        if file := described.config_file():
            refuse_unsupported(described.config(), file)
    attempts = [[*_DESCRIPTIONS, pattern] for pattern in _WEIGHTS.values()]
    folder = _download(name, revision, attempts, _complete_weights)
    return Repository(folder, revision=folder.name)


def _cached(name: str, revision: str | None, suffices: Callable[[Path], object]) -> Path | None:
    import huggingface_hub  # Slow to import, and local folders do without it.

    found = (huggingface_hub.try_to_load_from_cache(name, config, revision=revision) for config in _CONFIGS)
    folders = (Path(file).parent for file in found if isinstance(file, str))
    return next((folder for folder in folders if suffices(folder)), None)


def _download(
    name: str, revision: str | None, attempts: list[list[str]], suffices: Callable[[Path], object]
) -> Path:
    import huggingface_hub

    cached = _cached(name, revision, suffices)
    # `transformers` caches a model without these, and so can a download that was cut short.
    if cached and any((cached / file).is_file() for file in (*VOCABULARIES, PREPROCESSOR)):
        return cached
    for patterns in attempts:
        try:
            folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The hub's client passes on the errors of its HTTP libraries.
            if cached:
                return cached
            raise DownloadError(name, str(error).strip().partition("\n")[0].rstrip(".")[:200]) from error
        if suffices(folder):
            break
    return folder
