"""Port a Swin checkpoint from PyTorch, and look at what each of its blocks makes of an image.

python examples/inspect_features.py scan.png [HUB_NAME_FOLDER_OR_FILE]
"""

import argparse
import functools

import jax
import numpy as np
from PIL import Image

from conversion import load_pretrained

parser = argparse.ArgumentParser()
parser.add_argument("image")
parser.add_argument("source", nargs="?", default="microsoft/swin-tiny-patch4-window7-224")
arguments = parser.parse_args()

swin, variables = load_pretrained(arguments.source)
size = swin.config.image_size
pixels = np.asarray(Image.open(arguments.image).convert("RGB").resize((size, size))) / 255
images = (pixels[None] - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

apply = functools.partial(swin.apply, capture_intermediates=True, mutable="intermediates")
features, state = jax.jit(apply)(variables, images)
for name, recorded in state["intermediates"].items():
    if "block" in name:
        (output,) = recorded["__call__"]
        print(f"{name:<17} {output.shape!s:<18} deviation {np.std(output):.2f}")

strength = np.linalg.norm(features.final[0], axis=-1)
row, column = np.unravel_index(strength.argmax(), strength.shape)
print(f"The strongest of the {strength.size} final features is in row {row}, column {column}.")
