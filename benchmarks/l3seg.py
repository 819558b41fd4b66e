"""L³Seg with the paper's encoders. Ours is what `train` and `predict` run, from 8-bit images on the host."""

import dataclasses
import functools

import numpy as np

from benchmarks import models
from benchmarks.race import (
    MESH,
    ON_CPU,
    OURS,
    PEER_DEVICE,
    on_peer_device,
    peer_modes,
    peer_precision,
    race,
)
from medseg_jax.models.cost import count_multiply_adds
from medseg_jax.models.prompt_encoder import PromptEncoder
from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_jax.recipes import load_recipe
from medseg_jax.segmenter import Request, Segmenter
from medseg_nn import Bert, merge
from medseg_nn.parameters import variable_shapes

# 24 tokens, the customary length.
PROMPT = " ".join(f"word{index}" for index in range(23))
TOKENIZER = PromptTokenizer(None, 30_000, 512)


class Contest:
    def __init__(self, batch_size, image_size):
        count = batch_size or (8 if ON_CPU else 32)
        self.title, self.prompts = f"batch {count}, {image_size} pixels", [PROMPT] * count
        # The zoom is computed all the same. It is only never chosen, so that the losses can be compared.
        settings = {"train.batch_size": count, "model.image_size": image_size, "model.zoom_probability": 0}
        self.recipe = load_recipe("l3seg", settings)
        model = models.as_the_command_builds(self.recipe, models.random_weights)
        bert = Bert(model.module.config.text, model.dtype)
        text = models.random_weights(variable_shapes(bert.init, np.zeros((1, 1), np.int32)))["params"]
        self.variables = merge(model.variables, {"params": {"text": text}})
        self.model = dataclasses.replace(model, prompts=PromptEncoder(bert, text, TOKENIZER))
        images = np.random.default_rng(0).integers(0, 256, (count, image_size, image_size, 3), np.uint8)
        self.inputs = {"image": images, "mask": (images[..., 0] > 200).astype(np.uint8)}

    def peers(self, options, work, train):
        """`work` takes the twin, and a function that gives its logits."""
        if not peer_modes(options):
            return {}
        import torch

        from conversion.twins.l3seg import L3SegTwin

        twin = on_peer_device(L3SegTwin.from_flax(self.model.module.config, self.variables)).train(train)
        ids = torch.tensor([TOKENIZER(prompt) for prompt in self.prompts], device=PEER_DEVICE)
        mask = torch.ones_like(ids, dtype=torch.bool)
        mean, std = (
            torch.tensor(self.model.normalisation[name], device=PEER_DEVICE)[:, None, None]
            for name in ("mean", "std")
        )
        with peer_precision():
            cached = twin.encode_text(ids, mask)

        def logits(segment, encode_text):
            images = torch.from_numpy(self.inputs["image"]).to(PEER_DEVICE).permute(0, 3, 1, 2)
            with peer_precision():
                return segment((images / 255 - mean) / std, encode_text(ids, mask).float(), mask)

        peers, run = {}, work(twin)
        for name, compiled in peer_modes(options).items():
            segment, text = (torch.compile(f) if compiled else f for f in (twin.segment, twin.encode_text))
            for suffix, encode_text in (("", text), (", caching", lambda *_: cached)):
                peers[name + suffix] = functools.partial(run, functools.partial(logits, segment, encode_text))
        return peers


def infer(options, batch_size=None, image_size=224):
    contest = Contest(batch_size, image_size)
    segmenter = Segmenter(contest.model, contest.recipe)
    requests = [Request({"image": x}, [PROMPT], image_size, image_size) for x in contest.inputs["image"]]

    def ours():
        return [logits for _, (logits,) in segmenter.stream(requests, len(requests))]

    def peer(_):
        import torch

        return torch.no_grad()(lambda logits: logits().cpu().numpy())

    model, batch = models.countable(contest.recipe)
    cost = count_multiply_adds(
        lambda v, b: model.decode(v, model.encode(v, b), b, False), model.variables, batch
    )
    race(
        options, f"L³Seg inference, {contest.title}", {OURS: ours} | contest.peers(options, peer, False), cost
    )


def train(options, batch_size=None, image_size=224):
    contest = Contest(batch_size, image_size)
    trainer = models.trainer(contest.model, contest.recipe, MESH)

    def ours():
        return float(trainer.step(contest.model.batch(contest.inputs, contest.prompts))["loss"])

    def peer(twin):
        return models.peer_step(twin, contest.inputs["mask"], PEER_DEVICE, squared=False)

    candidates = {OURS: ours} | contest.peers(options, peer, True)
    race(options, f"L³Seg training step, {contest.title}", candidates, models.step_cost(contest.recipe))
