"""L³Seg: Lean Linear Layers for language-guided segmentation (Bhardwaj, Tambe and Neog)."""

from l3seg_jax.config import L3SegConfig, SwinConfig
from l3seg_jax.decoder import GatedCrossAttention, UpBlock
from l3seg_jax.model import L3Seg
from l3seg_jax.swin import Swin, SwinFeatures

__all__ = ["GatedCrossAttention", "L3Seg", "L3SegConfig", "Swin", "SwinConfig", "SwinFeatures", "UpBlock"]
