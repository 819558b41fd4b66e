"""The architectures that load, by the `model_type` in their `config.json`."""

from conversion.families.bert import BERT, DISTILBERT
from conversion.families.family import Family
from conversion.families.swin import SWIN, SWIN_V2

FAMILIES: dict[str, Family] = {"bert": BERT, "distilbert": DISTILBERT, "swin": SWIN, "swinv2": SWIN_V2}
