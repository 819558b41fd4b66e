"""Layers and pure functions that the segmentation models share."""

from medseg_nn.adapters.linen import add_adapters
from medseg_nn.attention import attention
from medseg_nn.bert import Bert, BertConfig
from medseg_nn.dense import AdaptedDense, Adapter, L3Dense
from medseg_nn.losses import cross_entropy_loss, dice_bce_loss, dice_loss, focal_loss, tversky_loss
from medseg_nn.masks import merge, partition, trainable_mask
from medseg_nn.resize import resize_bilinear

__all__ = [
    "AdaptedDense",
    "Adapter",
    "Bert",
    "BertConfig",
    "L3Dense",
    "add_adapters",
    "attention",
    "cross_entropy_loss",
    "dice_bce_loss",
    "dice_loss",
    "focal_loss",
    "merge",
    "partition",
    "resize_bilinear",
    "trainable_mask",
    "tversky_loss",
]
