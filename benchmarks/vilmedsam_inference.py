"""Simple-ViLMedSAM from image to mask on the CPU, against PyTorch: SAM ViT-B and a ViT-B/16 CLIP.

    python -m benchmarks.vilmedsam_inference

The weights are random, so nothing is downloaded. Every candidate encodes the word anew for each image.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import numpy as np
import torch
from torch.nn import functional

from benchmarks.timing import compare
from conversion.twins.m2ib import M2ibTwin
from conversion.twins.vilmedsam import ViLMedSAMTwin
from medseg_jax import allocator
from medseg_nn import BertConfig, resize_bilinear
from tests.support import randomised, relative_error
from vilmedsam_jax import SAM_VIT_B, Clip, ClipConfig, ViLMedSAM, ViLMedSAMConfig, VitConfig, m2ib

LAYER = 8
TOLERANCE = 1e-3
MODEL = ViLMedSAM(ViLMedSAMConfig(SAM_VIT_B))
CLIP = Clip(
    ClipConfig(
        kind="openai",
        vision=VitConfig(epsilon=1e-5),
        text=BertConfig(49_408, width=512, depth=12, heads=8, mlp_width=2048, max_length=77, epsilon=1e-5),
        activation="quick_gelu",
    )
)


def main() -> None:
    allocator.keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", action="store_true", help="time M2IB, SAM and the decoder separately")
    parser.add_argument("--compile", action="store_true", help="put the peers under torch.compile")
    options = parser.parse_args()

    rng, key, grid = np.random.default_rng(0), jax.random.key(0), MODEL.config.grid
    image = rng.standard_normal((1, 1024, 1024, 3), np.float32)
    thumbnail = rng.standard_normal((1, 224, 224, 3), np.float32)
    noise = rng.standard_normal((1, 10, 197, 768), np.float32)
    ids = np.array([[49_406, 6833, 335, 49_407]])
    variables = randomised(jax.eval_shape(MODEL.init, key, image, np.zeros((1, grid, grid))))
    clip_variables = randomised(jax.eval_shape(CLIP.init, key, thumbnail, ids))

    twin = ViLMedSAMTwin.from_flax(MODEL.config, variables)
    m2ib_twin = M2ibTwin(CLIP.config, clip_variables, LAYER)
    if options.compile:
        clip = m2ib_twin.clip
        blocks = [*twin.sam.vision_encoder.layers, *clip.vision_model.encoder.layers]
        for module in [*blocks, *clip.text_model.encoder.layers, twin.decoder]:
            module.compile()
    peer_image, peer_thumbnail = (
        torch.tensor(x).permute(0, 3, 1, 2).contiguous() for x in (image, thumbnail)
    )
    released, caching = (
        functools.partial(method, peer_thumbnail, torch.tensor(ids), torch.tensor(noise[0]))
        for method in (m2ib_twin.as_released, m2ib_twin.with_cached_features)
    )

    @torch.no_grad()
    def peer_encode() -> torch.Tensor:
        return twin.encode_image(peer_image)

    @torch.no_grad()
    def peer_decode(features: torch.Tensor, attribution: torch.Tensor) -> torch.Tensor:
        return twin.decode(
            features, 255 * functional.interpolate(attribution[None, None], grid, mode="bilinear")[0]
        )

    variables, clip_variables = jax.device_put((variables, clip_variables))
    encode = functools.partial(
        jax.jit(functools.partial(MODEL.apply, method="encode_image")), variables, image
    )
    attribute = functools.partial(m2ib, CLIP, clip_variables, thumbnail, ids, layer=LAYER, noise=noise)

    @jax.jit
    def decode(variables: dict, features: jax.Array, attribution: jax.Array) -> jax.Array:
        maps = 255 * resize_bilinear(attribution, (grid, grid))
        return MODEL.apply(variables, features, maps, method="decode")

    def race(title: str, candidates: dict[str, Callable[[], object]]) -> None:
        outputs: dict[str, np.ndarray] = {}

        def keep(name: str) -> None:
            outputs[name] = np.asarray(candidates[name]())

        print(f"\n{title}")
        compare({name: functools.partial(keep, name) for name in candidates}, options.rounds)
        ours, *peers = (output.squeeze() for output in outputs.values())
        error = max(relative_error(ours, peer) for peer in peers)
        print(f"Outputs differ by {error:.1e} (relative L2).")
        if not error < TOLERANCE:
            raise SystemExit("The candidates do not compute the same thing.")

    if options.parts:
        features, attribution = encode(), attribute()
        peer_inputs = (
            torch.tensor(np.array(features)).permute(0, 3, 1, 2),
            torch.tensor(np.array(attribution[0])),
        )
        race("M2IB", {"JAX": attribute, "PyTorch, as released": released, "PyTorch, caching": caching})
        race("SAM's encoder", {"JAX": encode, "PyTorch": lambda: peer_encode().permute(0, 2, 3, 1)})
        race(
            "Refinement and decoder",
            {
                "JAX": lambda: decode(variables, features, attribution),
                "PyTorch": lambda: peer_decode(*peer_inputs),
            },
        )
    else:
        race(
            "Image to mask",
            {
                "JAX": lambda: decode(variables, encode(), attribute()),
                "PyTorch, as released": lambda: peer_decode(peer_encode(), released()),
                "PyTorch, caching": lambda: peer_decode(peer_encode(), caching()),
            },
        )


if __name__ == "__main__":
    main()
