"""Train two models on COVID-QU-Ex's lungs, held in memory: python train_on_arrays.py COVID-QU-EX OUT"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import medseg_jax

records = []
for file in sorted(Path(sys.argv[1]).glob("*/*/images/*.png")):
    image, mask = (np.array(Image.open(f)) for f in (file, file.parents[1] / "lung masks" / file.name))
    records.append({"image": image, "mask": mask > 0, "text": "lung", "split": file.parts[-4]})
images, masks = zip(*((r["image"], r["mask"]) for r in records if r["split"] == "Test"), strict=True)
settings = {"model.image_size": 64, "train.batch_size": 8, "train.epochs": 200, "train.max_steps": 200}
for name in ("l3seg-tiny", "unet"):
    model = medseg_jax.train(name, records, Path(sys.argv[2]) / name, settings)
    scored = medseg_jax.score(model.predict_each(images, "lung"), masks)
    print(name, medseg_jax.evaluate(model, records)["dice_mean"], scored["dice_mean"])
