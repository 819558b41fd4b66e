"""A program that trains a model of one layer on arrays.

Its arguments are the run's folder and, optionally, the process whose callback fails.
"""

import sys
import time

import flax.linen as nn
import jax
import numpy as np

import medseg_jax

SETTINGS = {"model.image_size": 32, "train.epochs": 3, "train.learning_rate": 1e-2}


class SingleConvolution(medseg_jax.Model):
    def make_module(self):
        return nn.Conv(1, (3, 3))


def train(out, **callbacks):
    """12 steps of 8 images."""
    images = np.random.default_rng(0).integers(0, 256, (37, 32, 32), np.uint8)
    splits = ["train"] * 32 + ["val"] * 5
    records = [{"image": x, "mask": x > 127, "split": s} for x, s in zip(images, splits, strict=True)]
    return medseg_jax.train(SingleConvolution, records, out, SETTINGS, **callbacks)


def main(out, failing=None):
    def report(line):
        print("Loss", line["loss"], flush=True)
        if line["step"] == 2 and str(jax.process_index()) == failing:
            print("Failing at", time.time(), flush=True)
            raise ZeroDivisionError("in a callback")

    print("Dice", train(out, on_step=report).validation["dice_mean"])


if __name__ == "__main__":
    main(*sys.argv[1:])
