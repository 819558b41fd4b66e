"""The architectures that load, by the `model_type` in their `config.json`."""

from conversion.families.bert import BERT, DISTILBERT, ROBERTA
from conversion.families.biomedclip import BIOMEDCLIP
from conversion.families.clip import CLIP
from conversion.families.family import Family
from conversion.families.sam import SAM
from conversion.families.swin import SWIN, SWIN_V2
from conversion.families.vit import DINOV2, DINOV2_WITH_REGISTERS, VIT

FAMILIES: dict[str, Family] = {
    "bert": BERT,
    "clip": CLIP,
    "dinov2": DINOV2,
    "dinov2_with_registers": DINOV2_WITH_REGISTERS,
    "distilbert": DISTILBERT,
    "open_clip": BIOMEDCLIP,
    "roberta": ROBERTA,
    "sam": SAM,
    "swin": SWIN,
    "swinv2": SWIN_V2,
    "vit": VIT,
    "xlm-roberta": ROBERTA,
}


def model_types(*config_classes: type) -> list[str]:
    """The `model_type`s that load as a module whose `config` is of one of these classes.

    >>> model_types(BertConfig)
    ['bert', 'distilbert', 'roberta', 'xlm-roberta']
    """
    return [name for name, family in FAMILIES.items() if issubclass(family.config_class, config_classes)]
