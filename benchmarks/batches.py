"""Training batches of drawn scans, made in memory."""

import numpy as np
from PIL import Image

from medseg_jax.data.batch import Rows, stack
from medseg_jax.data.phantoms import KINDS, draw_phantom
from medseg_jax.runtime import cluster


def phantom_batches(model, size, count):
    """This process's rows of each. The masks double as attribution maps, so no CLIP is needed."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        rows = []
        for _ in range(size):
            (scan, masks), kind = draw_phantom(rng), rng.choice(list(KINDS))
            image = Image.fromarray(scan).convert("RGB")
            inputs = model.preprocessing.inputs(image, Image.fromarray(masks[kind]))
            rows.append(({**inputs, "mask": model.preprocessing.target(masks[kind])}, KINDS[kind][0]))
        inputs, prompts = zip(*cluster.own_share(rows), strict=True)
        yield model.batch(Rows(stack(inputs), prompts))
