"""L³Seg's training step and inference against its PyTorch twin, offline, with random weights.

    python -m benchmarks.l3seg [--batch-size 8] [--image-size 224] [--rounds 7] [--compile]

Ours is the code that `medseg train` and `medseg predict` run, from 8-bit images on the host. The twin runs
at the same precision and with the same allocator; its "text cached" rows skip the text encoder, as we do.
"""

import argparse
import copy
import functools

import jax
import numpy as np
import torch

from benchmarks.timing import compare
from conversion.twins.l3seg import L3SegTwin, dice_bce_loss
from l3seg_jax import L3Seg, L3SegConfig
from medseg_jax import allocator, devices
from medseg_jax.models.l3seg import L3SegModel
from medseg_jax.models.prompt_encoder import PromptEncoder
from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_jax.recipes import load_recipe
from medseg_jax.segmenter import Request, Segmenter
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.trainer import Trainer
from medseg_nn import Bert

# 24 tokens, the customary length.
PROMPT = " ".join(f"word{index}" for index in range(23))
TOKENIZER = PromptTokenizer(None, 30_000, 512)
NORMALISATION = {"mean": [0.5] * 3, "std": [0.25] * 3}


def random_variables(module, rng):
    example = np.zeros((1, 32, 32, 3), np.float32), np.zeros((1, 1), np.int32)

    def draw(path, leaf):
        if path[-1].key in ("scale", "var", "alpha"):
            return np.ones(leaf.shape, np.float32)
        return rng.standard_normal(leaf.shape, np.float32) * np.float32(0.02)

    return jax.tree.map_with_path(draw, jax.eval_shape(module.init, jax.random.key(0), *example))


class Peer:
    def __init__(self, twin, inputs, cache_text, compiled):
        self.device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        self.twin, self.inputs = copy.deepcopy(twin).to(self.device), inputs
        ids = [TOKENIZER(PROMPT)] * len(inputs["image"])
        self.ids = torch.tensor(ids, device=self.device)
        self.mask = torch.ones_like(self.ids, dtype=torch.bool)
        self.text = self.twin.encode_text(self.ids, self.mask) if cache_text else self.ids
        self.model = self.twin.segment if cache_text else self.twin
        self.model = torch.compile(self.model) if compiled else self.model
        self.optimizer = torch.optim.AdamW(
            [p for p in self.twin.parameters() if p.requires_grad], 3e-4, fused=True
        )

    def logits(self):
        images = torch.from_numpy(self.inputs["image"]).to(self.device).permute(0, 3, 1, 2)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            return self.model((images / 255 - 0.5) / 0.25, self.text, self.mask)

    @torch.no_grad()
    def infer(self):
        self.twin.eval()
        return self.logits().cpu().numpy()

    def step(self):
        self.twin.train()
        self.optimizer.zero_grad()
        loss = dice_bce_loss(self.logits(), torch.from_numpy(self.inputs["mask"]).to(self.device).float())
        loss.backward()
        self.optimizer.step()
        return loss.item()


def check_agreement(what, candidates, tolerance):
    ours, *theirs = (np.asarray(run()) for run in candidates.values())
    error = max(np.linalg.norm(ours - other) / np.linalg.norm(other) for other in theirs)
    print(f"\n{what}: relative error {error:.1e}")
    if not error < tolerance:
        raise SystemExit("The two sides do not compute the same thing.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="also time the twin under torch.compile")
    options = parser.parse_args()
    allocator.keep_freed_memory()

    count, size, rng = options.batch_size, options.image_size, np.random.default_rng(0)
    # The zoom is computed all the same; it is only never chosen, so that the losses can be compared.
    recipe = load_recipe(
        "l3seg", {"train.batch_size": count, "model.image_size": size, "model.zoom_probability": 0}
    )
    module = L3Seg(L3SegConfig(), devices.compute_dtype("auto"))
    variables = random_variables(module, rng)
    twin = L3SegTwin.from_flax(module.config, variables)
    encoder = PromptEncoder(
        Bert(module.config.text, module.dtype), variables["params"].pop("text"), TOKENIZER
    )
    model = L3SegModel(module, recipe.model, variables, encoder, NORMALISATION, {})

    images = rng.integers(0, 256, (count, size, size, 3), np.uint8)
    inputs = {"image": images, "mask": (images[..., 0] > 200).astype(np.uint8)}
    peers = {
        f"PyTorch{', compiled' * compiled}{', text cached' * cached}": Peer(twin, inputs, cached, compiled)
        for compiled in (False, True)[: 1 + options.compile]
        for cached in (False, True)
    }
    segmenter = Segmenter(model, recipe)
    trainer = Trainer(model, make_optimizer(recipe.train, 1000, 100), 0, segmenter.mesh)
    requests = [Request({"image": image}, [PROMPT], size, size) for image in images]

    def infer():
        return [logits for _, (logits,) in segmenter.stream(requests, count)]

    def step():
        return float(trainer.step(model.batch(inputs, [PROMPT] * count))["loss"])

    print(f"{devices.describe_devices()}, {module.dtype}, batch {count}, {size} pixels")
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}")
    for title, ours, theirs in (("Inference", infer, Peer.infer), ("Training step", step, Peer.step)):
        candidates = {"medseg-jax": ours} | {name: functools.partial(theirs, p) for name, p in peers.items()}
        check_agreement(title, candidates, 1e-4 if module.dtype == np.float32 else 5e-2)
        compare(candidates, options.rounds)


if __name__ == "__main__":
    main()
