"""Simple-ViLMedSAM: a mask from an image and one word, by CLIP's attribution and SAM's features."""

from vilmedsam_jax.attribution import attention_rollout, m2ib, m2ib_from_features
from vilmedsam_jax.clip import Clip
from vilmedsam_jax.config import (
    SAM_VIT_B,
    SAM_VIT_H,
    SAM_VIT_L,
    ClipConfig,
    DecoderConfig,
    SamConfig,
    ViLMedSAMConfig,
    VitConfig,
)
from vilmedsam_jax.decoder import Decoder
from vilmedsam_jax.model import ViLMedSAM
from vilmedsam_jax.refinement import refine_by_affinity
from vilmedsam_jax.sam import SamEncoder

__all__ = [
    "SAM_VIT_B",
    "SAM_VIT_H",
    "SAM_VIT_L",
    "Clip",
    "ClipConfig",
    "Decoder",
    "DecoderConfig",
    "SamConfig",
    "SamEncoder",
    "ViLMedSAM",
    "ViLMedSAMConfig",
    "VitConfig",
    "attention_rollout",
    "m2ib",
    "m2ib_from_features",
    "refine_by_affinity",
]
