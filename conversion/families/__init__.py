"""The architectures that load, by the `model_type` in their `config.json`."""

from conversion.families.bert import BERT, DISTILBERT
from conversion.families.biomedclip import BIOMEDCLIP
from conversion.families.clip import CLIP
from conversion.families.family import Family
from conversion.families.sam import SAM
from conversion.families.swin import SWIN, SWIN_V2

FAMILIES: dict[str, Family] = {
    "bert": BERT,
    "clip": CLIP,
    "distilbert": DISTILBERT,
    "open_clip": BIOMEDCLIP,
    "sam": SAM,
    "swin": SWIN,
    "swinv2": SWIN_V2,
}
