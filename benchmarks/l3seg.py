"""L³Seg with the paper's encoders. Ours is what `train` and `predict` run, from 8-bit images on the host."""

import functools

import numpy as np

from benchmarks import models
from benchmarks.profiling import print_longest_kernels
from benchmarks.race import (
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
from benchmarks.rehearsal import sized_recipe
from benchmarks.timing import print_table, take_turns
from medseg_jax.data.batch import Rows
from medseg_jax.inference.predictor import Predictor, Request
from medseg_nn import merge

# 24 tokens, the customary length.
PROMPT = " ".join(f"word{index}" for index in range(23))


class Contest:
    def __init__(self, batch_size, image_size, kernels=True):
        settings = {
            "train.batch_size": batch_size or (8 if ON_CPU else 32),
            "model.image_size": image_size,
            "model.kernels": kernels,
            # The zoom is computed all the same. It is only never chosen, so that the losses can be compared.
            "model.zoom_probability": 0,
        }
        self.recipe = sized_recipe("l3seg", settings)
        self.model = models.as_the_command_builds(self.recipe, models.random_weights)
        count, side = self.recipe.train.batch_size, self.recipe.model.image_size
        self.title = f"batch {count}, {side} pixels ({models.describe_kernels(self.model)})"
        images = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
        self.inputs = {"image": images, "mask": (images[..., 0] > 200).astype(np.uint8)}
        self.prompts = [PROMPT] * count

    def batch(self):
        return self.model.batch(Rows(self.inputs, self.prompts))

    def our_step(self):
        trainer = models.trainer(self.model, self.recipe, MESH)
        return lambda: float(trainer.step(self.batch())["loss"])

    def peers(self, options, work, train):
        """`work` takes the twin, and a function that gives its logits."""
        if not peer_modes(options):
            return {}
        import torch

        from conversion.twins.l3seg import L3SegTwin

        encoder = self.model.prompts
        variables = merge(self.model.variables, {"params": {"text": encoder.params}})
        twin = on_peer_device(L3SegTwin.from_flax(self.model.module.config, variables)).train(train)
        ids = torch.tensor([encoder.tokenizer(prompt) for prompt in self.prompts], device=PEER_DEVICE)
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
            segment, text = (compile_peer(f) if compiled else f for f in (twin.segment, twin.encode_text))
            for suffix, encode_text in (("", text), (", caching", lambda *_: cached)):
                peers[name + suffix] = functools.partial(run, functools.partial(logits, segment, encode_text))
        return peers


def infer(options, batch_size=None, image_size=224):
    contest = Contest(batch_size, image_size, not options.no_kernels)
    predictor = Predictor(contest.model)
    requests = [Request({"image": x}, [PROMPT], *x.shape[:2]) for x in contest.inputs["image"]]

    def ours():
        return [logits for _, (logits,) in predictor.stream(requests, len(requests))]

    def peer(_):
        import torch

        return torch.no_grad()(lambda logits: logits().cpu().numpy())

    cost = sum(models.inference_costs(contest.recipe))
    race(
        options, f"L³Seg inference, {contest.title}", {OURS: ours} | contest.peers(options, peer, False), cost
    )


def train(options, batch_size=None, image_size=224):
    contest = Contest(batch_size, image_size, not options.no_kernels)

    def peer(twin):
        return models.peer_step(twin, contest.inputs["mask"], PEER_DEVICE, squared=False)

    candidates = {OURS: contest.our_step()} | contest.peers(options, peer, True)
    race(options, f"L³Seg training step, {contest.title}", candidates, models.step_cost(contest.recipe))


def batch_sizes(options):
    """Equally many images, in steps of 8 and in one of the recipe's 32."""
    small, large = (Contest(size, 224).our_step() for size in (8, 32))
    candidates = {"4 steps of 8": lambda: [small() for _ in range(4)], "1 step of 32": large}
    for run in candidates.values():
        run()
    print_table(take_turns(candidates, options.rounds), {})


def profile(options):
    contest = Contest(None, 224, not options.no_kernels)
    print(f"L³Seg training step, {contest.title}", flush=True)
    print_longest_kernels(contest.our_step())
