"""How a pretrained CLIP wants its images and text prepared."""

import dataclasses

from conversion.checkpoint import describe
from conversion.errors import ConversionError
from conversion.sources import Repository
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
    clip, config = describe(repository)
    if not isinstance(clip, Clip):
        raise ConversionError(f"{repository.path} holds a {config['model_type']} model, not a CLIP.")
    stated = repository.preprocessor()
    mean, deviation = stated.get("image_mean", _MEAN), stated.get("image_std", _DEVIATION)
    context_length = clip.config.text.max_length
    if clip.config.kind == "biomed":
        context_length = config["model_cfg"]["text_cfg"].get("context_length", _CONTEXT_LENGTH)
    return ClipInputs(clip.config.vision.image_size, tuple(mean), tuple(deviation), context_length)
