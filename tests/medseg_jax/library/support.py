"""A model that compiles in a moment, and data for it."""

import json

import flax.linen as nn
import numpy as np

import medseg_jax

SETTINGS = {"model.image_size": 32, "train.epochs": 3, "train.learning_rate": 0.5}


@medseg_jax.register_model("pixels")
class Pixels(medseg_jax.Model):
    def make_module(self):
        return nn.Dense(1)


def discs(count, seed=0, shape=(40, 48), **fields):
    rng, (rows, columns) = np.random.default_rng(seed), np.indices(shape)
    masks = [
        np.hypot(rows - y, columns - x) < r for y, x, r in rng.uniform((10, 10, 6), (30, 30, 12), (count, 3))
    ]
    images = [rng.normal(50 + 150 * mask, 40).clip(0, 255).astype(np.uint8) for mask in masks]
    return [
        {"image": image, "mask": mask, "text": "disc", **fields}
        for image, mask in zip(images, masks, strict=True)
    ]


SCANS = discs(16, split="train") + discs(4, 1, split="val") + discs(11, 2, split="test")
TEST = SCANS[-11:]


def train(out, overrides=None, recipe="pixels", data=SCANS, **options):
    return medseg_jax.train(recipe, data, out, SETTINGS | (overrides or {}), **options)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses(run):
    return [line["loss"] for line in lines(run / "history.jsonl")]
