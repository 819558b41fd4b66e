"""How a pretrained CLIP wants its images and text prepared."""

import dataclasses

from conversion.errors import ConversionError
from conversion.pretrained import build_module
from conversion.sources import Repository
from conversion.tensor_files import read_json
from vilmedsam_jax import Clip

# What `transformers` and OpenCLIP use for a repository that states none.
_MEAN = (0.48145466, 0.4578275, 0.40821073)
_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
_CONTEXT_LENGTH = 77


@dataclasses.dataclass(frozen=True)
class ClipInputs:
    """`mean` and `deviation` are for RGB values from 0 to 1. Texts have at most `context_length` tokens."""

    image_size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    context_length: int


def clip_inputs(repository: Repository) -> ClipInputs:
    """Read from the repository's descriptions alone; its weights need not be there."""
    clip, config = build_module(repository), repository.config()
    if not isinstance(clip, Clip):
        raise ConversionError(f"{repository.folder} holds a {config['model_type']} model, not a CLIP.")
    if clip.config.kind == "biomed":
        stated = config.get("preprocess_cfg", {})
        mean, deviation = stated.get("mean", _MEAN), stated.get("std", _DEVIATION)
        context_length = config["model_cfg"]["text_cfg"].get("context_length", _CONTEXT_LENGTH)
    else:
        file = repository.folder / "preprocessor_config.json"
        stated = read_json(file) if file.is_file() else {}
        mean, deviation = stated.get("image_mean", _MEAN), stated.get("image_std", _DEVIATION)
        context_length = clip.config.text.max_length
    return ClipInputs(clip.config.vision.image_size, tuple(mean), tuple(deviation), context_length)
