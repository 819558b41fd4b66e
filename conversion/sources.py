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
ADAPTER_CONFIG, _ADAPTERS = "adapter_config.json", ["adapter_model.safetensors", "adapter_model.bin"]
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

    `file` is the weights file in it, if the user named one. Unless `adapted`, its adapter is ignored.
    """

    folder: Path
    revision: str | None = None
    file: Path | None = None
    adapted: bool = True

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
        found = self.file or _complete_weights(self.folder)
        if self.file and self.file.name in _ADAPTERS:
            found = _complete_weights(self.folder)
        if found is None and any((self.folder / name).is_file() for name in _ADAPTERS):
            raise ConversionError(
                f"{self.folder} holds a PEFT adapter without its base. Put the base's weights and "
                "config.json beside it. If they are there under another name, give that file."
            )
        if found is None:
            raise ConversionError(
                f"{self.folder} has neither model.safetensors nor pytorch_model.bin, nor all their shards. "
                "If its weights have another name, give that file."
            )
        return found

    def adapter(self) -> Path | None:
        """The weights of the PEFT adapter that lies beside the model's."""
        if not self.adapted:
            return None
        found = next((self.folder / name for name in _ADAPTERS if (self.folder / name).is_file()), None)
        if found is None and (self.folder / ADAPTER_CONFIG).is_file():
            raise ConversionError(
                f"{self.folder} has an {ADAPTER_CONFIG}, but no {' or '.join(_ADAPTERS)}. Put the adapter's "
                "weights there or, if the model has them merged, move that file away."
            )
        if found and _complete_weights(self.folder) not in (None, self.weights()):
            raise ConversionError(
                f"{found} may or may not be merged into {self.weights()} already. Give that file a folder of "
                "its own, with the adapter if it needs it."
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


def fetch(
    source: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True, part: bool = False
) -> Repository:
    """The folder or file that `source` names, or else that hub model, downloaded unless it is cached.

    No weights are downloaded for a model whose settings show that it would not load, unless only a `part` of
    it is wanted.
    """
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_dir():
        return Repository(path.resolve())
    if path.is_file():
        # In the hub's cache the file is a link, and its descriptions lie beside the link.
        folder = path.parent.resolve()
        return Repository(folder, file=folder / path.name)
    if not _is_hub_name(name):
        raise ConversionError(f"The model folder or file {name} does not exist.")
    if not weights or not _cached(name, revision, _complete_weights):
        folder = _download(name, revision, [_DESCRIPTIONS], _config_file)
        described = Repository(folder, revision=folder.name)
        # Without a `model_type`, as in `timm`'s repositories, only the weights tell the architecture.
        if not weights and "model_type" in described.config():
            return described
        if not part and (file := described.config_file()):
            refuse_unsupported(described.config(), file)
    attempts = [[*_DESCRIPTIONS, ADAPTER_CONFIG, *_ADAPTERS, pattern] for pattern in _WEIGHTS.values()]
    folder = _download(name, revision, attempts, _complete_weights)
    return Repository(folder, revision=folder.name)


def fetch_tokenizer(source: str | os.PathLike[str]) -> Path:
    """The folder that `source` names or lies in, or else that hub model's, with its tokenizer alone."""
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_file() and path.name not in TOKENIZER_FILES:
        raise ConversionError(f"{name} is none of {', '.join(VOCABULARIES)}. Give it its usual name.")
    if path.exists():
        return path if path.is_dir() else path.parent
    if not _is_hub_name(name):
        raise ConversionError(f"The tokenizer's folder or file {name} does not exist.")
    return _download(name, None, [[*_CONFIGS, *TOKENIZER_FILES]], has_tokenizer)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def _is_hub_name(name: str) -> bool:
    is_file = name.endswith((*_WEIGHT_SUFFIXES, *TOKENIZER_FILES))
    return not is_file and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None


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
