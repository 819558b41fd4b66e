"""The features of a SAM that neither trains nor sees augmented images, computed once and cached."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, UInt8

from medseg_jax.data.batch import Batch
from medseg_jax.models.bases import weights_digest
from medseg_jax.models.saved import BaseReference
from medseg_jax.storage.array_cache import ArrayCache
from medseg_jax.storage.code import source_fingerprint
from medseg_nn.masks import Tree
from vilmedsam_jax import ViLMedSAM

_SAM_CODE = source_fingerprint(
    "medseg_jax.data.preprocessing", "medseg_jax.models.vilmedsam", "medseg_nn", "vilmedsam_jax"
)


class FrozenSam:
    def __init__(
        self,
        module: ViLMedSAM,
        params: Tree,
        reference: BaseReference | None,
        encode: Callable[[Tree, Batch], jax.Array],
    ) -> None:
        config, weights = module.config, weights_digest(reference, params)
        self._cache = ArrayCache("features", _SAM_CODE, weights, config.sam, config.image_size, module.dtype)
        self._encode, self._variables = jax.jit(encode), jax.device_put({"params": {"sam": params}})

    def __call__(
        self, image: UInt8[np.ndarray, "s s 3"], valid: UInt8[np.ndarray, "s s"]
    ) -> Float[np.ndarray, "g g c"]:
        batch = Batch(image[None], maps={"valid": valid[None]})
        return self._cache.get(
            [image, valid], lambda: np.asarray(self._encode(self._variables, batch)[0], np.float32)
        )
