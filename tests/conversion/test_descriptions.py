"""Stored architectures, of this release and of earlier ones."""

import dataclasses
import json
from pathlib import Path

import pytest

from conversion.trained import Architecture
from l3seg_jax import L3SegConfig, PlainVitConfig, SwinConfig
from medseg_nn import BertConfig

RELEASED = Path(__file__).parents[1] / "medseg_jax/released"


def rebuilt(stored):
    return Architecture.described_by("l3seg", {"architecture": stored, "preprocessing": {"size": 64}}).config


@pytest.mark.parametrize("vision", [SwinConfig(), PlainVitConfig(), PlainVitConfig("vit")])
def test_a_configuration_survives_json(vision):
    config = L3SegConfig(vision, BertConfig(position_offset=2), dropout=0.1, stochastic_depth=0.2)
    assert rebuilt(json.loads(json.dumps(dataclasses.asdict(config)))) == config


def test_a_damaged_vit_is_not_taken_for_a_swin():
    with pytest.raises(ValueError, match="kind"):
        rebuilt({"vision": dataclasses.asdict(PlainVitConfig()) | {"kind": "beit", "heads": [6]}})


@pytest.mark.parametrize("family", ["l3seg", "vilmedsam"])
def test_the_first_releases_descriptions_load(family):
    description = json.loads((RELEASED / f"{family}-1.json").read_text("utf-8"))["model.json"]["model"]
    config = Architecture.described_by(family, description).config
    assert config.dropout == config.stochastic_depth == 0
    assert family != "l3seg" or isinstance(config.vision, SwinConfig)
