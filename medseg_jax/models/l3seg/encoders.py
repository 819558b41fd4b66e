"""What may stand in L³Seg's `model.vision` and `model.text`, a user's own image encoder included."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax.core import unfreeze

from l3seg_jax import PlainVitConfig, SwinConfig
from medseg_jax.config.registry import Registry
from medseg_jax.data.preprocessing import IMAGENET
from medseg_jax.errors import UserError
from medseg_jax.models.bases import (
    RANDOM_TINY,
    Slot,
    changed_in,
    digest_parameters,
    refer_to,
    require_same_base,
)
from medseg_jax.models.saved import BaseReference, SavedModel
from medseg_nn import BertConfig
from medseg_nn.masks import Tree

SLOTS = {
    "vision": Slot(
        "vision", (SwinConfig, PlainVitConfig), {"microsoft/swinv2-tiny-patch4-window8-256": SwinConfig()}
    ),
    "text": Slot("text", (BertConfig,), {"medicalai/ClinicalBERT": BertConfig()}),
}
# Saved models that use them rely on these sizes.
TINY: dict[str, Any] = {
    "vision": SwinConfig(image_size=64, width=24, depths=(1, 1, 1), heads=(1, 2, 4), window=4, mlp_ratio=2),
    "text": BertConfig(vocabulary=4096, width=96, depth=1, heads=2, mlp_width=96),
}


class OwnEncoder(NamedTuple):
    module: nn.Module
    variables: Tree
    normalisation: dict[str, list[float]]

    def reference(self, name: str, saved: SavedModel | None) -> BaseReference:
        params = self.variables["params"]
        digest = digest_parameters(params)
        require_same_base("vision", name, digest, saved)
        record = {"source": name, "revision": None, "sha256": digest, "registered": True}
        return refer_to("vision", record, params, changed_in(saved, "vision", params))


ENCODERS: Registry[OwnEncoder] = Registry("encoder", {}, [RANDOM_TINY])


def register_encoder(
    name: str,
    module: nn.Module,
    variables: Tree,
    mean: Sequence[float] = tuple(IMAGENET["mean"]),
    std: Sequence[float] = tuple(IMAGENET["std"]),
) -> None:
    """Make a Flax module an image encoder for L³Seg, which `model.vision` can then name.

    Its adapters train, and with `model.projection=dense` all of it does.

    Args:
        module: From normalised images to one feature map, or to several, each half the size of the last.
        variables: Its `params`, and any `batch_stats`. A saved model holds their hash, as for any base.
        mean, std: Of the RGB values, from 0 to 1, that it expects.

    Example:
        encoder, params = medseg_nn.add_adapters(encoder, params, ["*/query"], key=key)
        medseg_jax.register_encoder("mine", encoder, {"params": params})
        medseg_jax.train("l3seg", "scans", "runs/mine", {"model.vision": "mine"})
    """
    if not isinstance(module, nn.Module) or "params" not in variables:
        raise UserError("An encoder is a Linen module, with variables that have params, as its init returns.")
    on_host = jax.tree.map(
        np.array, nn.meta.unbox(unfreeze(dict(variables)))
    )  # The caller may donate its own.
    normalisation = {"mean": list(map(float, mean)), "std": list(map(float, std))}
    ENCODERS.registrar(name)(OwnEncoder(module, on_host, normalisation))
