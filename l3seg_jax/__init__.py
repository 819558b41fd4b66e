"""L³Seg: Lean Linear Layers for language-guided segmentation (Bhardwaj, Tambe and Neog)."""

from l3seg_jax.config import L3SegConfig, PlainVitConfig, SwinConfig
from l3seg_jax.decoder import GatedCrossAttention, UpBlock
from l3seg_jax.model import L3Seg
from l3seg_jax.pyramid import FeaturePyramid
from l3seg_jax.swin import Swin, SwinFeatures
from l3seg_jax.vit import PlainVit

__all__ = [
    "FeaturePyramid",
    "GatedCrossAttention",
    "L3Seg",
    "L3SegConfig",
    "PlainVit",
    "PlainVitConfig",
    "Swin",
    "SwinConfig",
    "SwinFeatures",
    "UpBlock",
]
