"""Simple-ViLMedSAM and its parts, with a ViT-B/16 CLIP. Every side encodes the word anew for each image."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import models
from benchmarks.race import (
    DTYPE,
    MESH,
    ON_CPU,
    OURS,
    PEER_DEVICE,
    compile_peer,
    on_peer_device,
    peer_modes,
    peer_precision,
    race,
)
from benchmarks.rehearsal import REHEARSING, sized_recipe
from medseg_jax.data.batch import Batch
from medseg_jax.data.preprocessing import IMAGENET
from medseg_jax.models.cost import count_multiply_adds
from medseg_jax.models.precision import cast_frozen_kernels
from medseg_jax.runtime import devices
from medseg_nn import BertConfig, resize_bilinear
from tests.support import randomised
from tests.vilmedsam_jax import tiny
from vilmedsam_jax import Clip, ClipConfig, VitConfig, m2ib

# The refinement's threshold turns rounding into other neighbours.
TOLERANCE = 1e-3
_VIT_B_16 = ClipConfig(
    kind="openai",
    vision=VitConfig(epsilon=1e-5),
    text=BertConfig(49_408, width=512, depth=12, heads=8, mlp_width=2048, max_length=77, epsilon=1e-5),
    activation="quick_gelu",
)
CLIP, LAYER, IDS = (
    (tiny.CLIP, 0, tiny.IDS[:1]) if REHEARSING else (_VIT_B_16, 8, np.array([[49_406, 6833, 335, 49_407]]))
)


class Maps:
    """M2IB on a batch of images."""

    def __init__(self, batch_size):
        rng, self.clip = np.random.default_rng(0), Clip(CLIP, DTYPE)
        side, tokens = CLIP.vision.image_size, (CLIP.vision.image_size // CLIP.vision.patch) ** 2 + 1
        self.images = rng.standard_normal((batch_size, side, side, 3), np.float32)
        self.noise = rng.standard_normal((batch_size, 10, tokens, CLIP.vision.width), np.float32)
        self.weights = randomised(jax.eval_shape(self.clip.init, jax.random.key(0), self.images, IDS))
        self.on_device = jax.device_put((self.weights, list(self.noise[:, None])))

    def ours(self):
        weights, noise = self.on_device
        # One image at a time, as the application does it.
        pairs = zip(self.images[:, None], noise, strict=True)
        return jnp.concatenate([m2ib(self.clip, weights, x, IDS, layer=LAYER, noise=n) for x, n in pairs])

    def peers(self, compiled):
        """As the authors run it, and with all that is frozen computed once."""
        import torch

        from conversion.twins.m2ib import M2ibTwin

        twin = M2ibTwin(CLIP, self.weights, LAYER)
        twin.clip.to(PEER_DEVICE)
        for tower in (twin.clip.vision_model, twin.clip.text_model) if compiled else ():
            for block in tower.encoder.layers:
                block.forward = compile_peer(block.forward)  # Hooks stay outside.
        ids, noise = (torch.tensor(x, device=PEER_DEVICE) for x in (IDS, self.noise))

        def run(method):
            images = torch.from_numpy(self.images).to(PEER_DEVICE).permute(0, 3, 1, 2).contiguous()
            with peer_precision():
                return torch.stack([method(x[None], ids, n) for x, n in zip(images, noise, strict=True)])

        return {
            "": functools.partial(run, twin.as_released),
            ", caching": functools.partial(run, twin.with_cached_features),
        }


class Segmentation:
    """SAM and the decoder on a batch of 8-bit images."""

    def __init__(self, options, batch_size=1, image_size=1024):
        settings = {
            "model.sam": f"facebook/sam-vit-{options.sam or ('base' if ON_CPU else 'huge')}",
            "model.image_size": image_size,
            "model.flips": False,
            "model.fused_attention": not options.no_kernels,
            "train.batch_size": batch_size,
            "train.micro_batch_size": None,
        }
        self.recipe = sized_recipe("vilmedsam", settings)
        self.model = models.as_the_command_builds(self.recipe, randomised)
        count, side = self.recipe.train.batch_size, self.recipe.model.image_size
        self.title = (
            f"{self.recipe.model.sam}, batch {count}, {side} pixels ({models.describe_kernels(self.model)})"
        )
        rng, self.grid = np.random.default_rng(0), self.model.module.config.grid
        self.images = rng.integers(0, 256, (count, side, side, 3), np.uint8)
        self.valid = np.ones((count, side, side), np.uint8)
        self.maps = rng.random((count, 224, 224), np.float32)
        self.weights = devices.replicate(cast_frozen_kernels(self.model.variables, self.model), MESH)
        self._encode, self._decode = (
            devices.jit_on(MESH, DTYPE, f) for f in (self.model.encode, self._logits)
        )

    def encode(self):
        return self._encode(self.weights, Batch(self.images, maps={"valid": self.valid}))

    def decode(self, features, maps):
        return self._decode(self.weights, features, maps)

    def on_grid(self, maps):
        return 255 * resize_bilinear(maps, (self.grid, self.grid))

    def _logits(self, weights, features, maps):
        return self.model.decode(weights, features, Batch(maps={"attribution": self.on_grid(maps)})).logits


class Peer:
    def __init__(self, ours, compiled):
        import torch

        from conversion.twins.vilmedsam import ViLMedSAMTwin

        self.ours, self.torch = ours, torch
        self.twin = on_peer_device(ViLMedSAMTwin.from_flax(ours.model.module.config, ours.model.variables))
        self.mean, self.std = (torch.tensor(IMAGENET[name], device=PEER_DEVICE) for name in ("mean", "std"))
        self._decode = compile_peer(self.twin.decode) if compiled else self.twin.decode
        for block in self.twin.sam.vision_encoder.layers if compiled else ():
            block.forward = compile_peer(block.forward)

    def encode(self):
        images = self.torch.from_numpy(self.ours.images).to(PEER_DEVICE)
        with peer_precision():
            return self.twin.encode_image(((images / 255 - self.mean) / self.std).permute(0, 3, 1, 2))

    def decode(self, features, maps):
        maps = self.torch.as_tensor(maps, device=PEER_DEVICE)[:, None]
        maps = 255 * self.torch.nn.functional.interpolate(maps, self.ours.grid, mode="bilinear")[:, 0]
        with peer_precision():
            return self._decode(features, maps)


def _race(options, title, ours, peers, multiply_adds):
    """`ours` gives a JAX array. `peers` takes whether to compile, and gives functions by suffix."""

    def on_host(peer):
        return lambda: peer().detach().float().cpu().numpy()

    candidates = {OURS: lambda: np.asarray(ours())}
    for name, compiled in peer_modes(options).items():
        candidates |= {name + suffix: on_host(peer) for suffix, peer in peers(compiled).items()}
    race(options, title, candidates, multiply_adds, TOLERANCE)


def attribute(options):
    maps = Maps(1)
    _race(options, f"M2IB after block {LAYER}", maps.ours, maps.peers, count_multiply_adds(maps.ours))


def encode(options):
    ours = Segmentation(options)

    def peers(compiled):
        peer = Peer(ours, compiled)
        return {"": peer.torch.no_grad()(lambda: peer.encode().permute(0, 2, 3, 1))}

    _race(options, f"The encoder of {ours.title}", ours.encode, peers, models.inference_costs(ours.recipe)[0])


def decode(options):
    ours = Segmentation(options)
    features = ours.encode()

    def peers(compiled):
        peer = Peer(ours, compiled)
        given = peer.torch.tensor(np.asarray(features, np.float32), device=PEER_DEVICE).permute(0, 3, 1, 2)
        return {"": peer.torch.no_grad()(lambda: peer.decode(given, ours.maps))}

    _, cost = models.inference_costs(ours.recipe)
    _race(options, "Refinement and decoder", lambda: ours.decode(features, ours.maps), peers, cost)


def infer(options, batch_size=1, image_size=1024):
    ours = Segmentation(options, batch_size, image_size)
    maps = Maps(len(ours.images))

    def peers(compiled):
        peer = Peer(ours, compiled)
        segment = peer.torch.no_grad()(lambda maps: peer.decode(peer.encode(), maps))
        return {suffix: lambda f=f: segment(f()) for suffix, f in maps.peers(compiled).items()}

    cost = sum(models.inference_costs(ours.recipe)) + count_multiply_adds(maps.ours)
    _race(
        options, f"Image to mask, {ours.title}", lambda: ours.decode(ours.encode(), maps.ours()), peers, cost
    )


def train(options, batch_size=1, image_size=1024):
    ours = Segmentation(options, batch_size, image_size)
    del ours.weights  # The trainer places its own.
    masks = (ours.images[..., 0] > 200).astype(np.uint8)
    batch = Batch(
        ours.images, masks, maps={"valid": ours.valid, "attribution": np.asarray(ours.on_grid(ours.maps))}
    )
    trainer = models.trainer(ours.model, ours.recipe, MESH)
    candidates = {OURS: lambda: float(trainer.step(batch)["loss"])}

    def peer_step(compiled):
        peer = Peer(ours, compiled)
        step = models.peer_step(peer.twin.train(), masks, PEER_DEVICE, squared=True)

        def logits():
            # The decoder's batch norm is defined on single images.
            pairs = zip(peer.encode(), ours.maps, strict=True)
            return peer.torch.cat([peer.decode(features[None], one[None]) for features, one in pairs])

        return functools.partial(step, logits)

    candidates |= {name: peer_step(compiled) for name, compiled in peer_modes(options).items()}
    race(
        options,
        f"Training step, {ours.title}, remat {ours.model.module.config.remat}",
        candidates,
        models.step_cost(ours.recipe),
        TOLERANCE,
    )
