"""Sweep the learning rate, and cut short the runs that fall behind: python sweep.py OUT"""

import sys

from discs import draw_discs

import medseg_jax

scans, best_by_epoch, results = list(draw_discs(64)), {}, {}


def is_hopeless(line):
    """True ends the run: here, once it scores under half of the best that any had at this epoch."""
    best = best_by_epoch[line["epoch"]] = max(best_by_epoch.get(line["epoch"], 0), line["dice_mean"])
    return line["dice_mean"] < best / 2


for rate in (1e-2, 1e-6):
    settings = {"model.image_size": 32, "model.depth": 2, "train.epochs": 6, "train.learning_rate": rate}
    segmenter = medseg_jax.train("unet", scans, f"{sys.argv[1]}/{rate}", settings, on_validation=is_hopeless)
    results[rate] = segmenter.validation["dice_mean"]
print(f"Best rate on the validation split: {max(results, key=results.get)}")
