"""The cost of listing and preparing N images: `python -m benchmarks.preparation N [--check] [--like DIR]`.

The images are tiny, so the figures are the cost per file, without that of its pixels. With `--like`, they are
that data set's, flipped, turned and cropped as often as N needs, and prepared at 224 pixels.
"""

import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data.checks.check import check_data
from medseg_jax.data.checks.duplicates import find_duplicates, miniature_of, signature_of
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.memory import add_seen
from medseg_jax.data.overlap import Overlap
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.data.samples import map_samples
from medseg_jax.data.splits import Splits, split_for_training
from medseg_jax.data.store import Example, prepare


def write_data(root: Path, count: int) -> None:
    rng, rows = np.random.default_rng(0), ["image,text,split"]
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for index in range(count):
        pixels = rng.integers(0, 256, (32, 32), np.uint8)
        Image.fromarray(pixels).save(root / f"images/{index}.bmp")
        Image.fromarray(pixels > 127).save(root / f"masks/{index}.bmp")
        rows.append(f"{index}.bmp,one lesion in scan {index},{'train' if index % 5 else 'test'}")
    (root / "prompts.csv").write_text("\n".join(rows))


def write_data_like(root: Path, count: int, source: str) -> None:
    cases = read_cases(Folder(path=source), DataSettings())
    samples = list(map_samples(lambda _, read: read(), cases))
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for index in range(count):
        turn, sample = index // len(samples), samples[index % len(samples)]
        for folder, image in (("images", sample.picture.image), ("masks", Image.fromarray(sample.truth))):
            image = image.transpose(Image.Transpose(turn % 8 - 1)) if turn % 8 else image
            image.convert("L").crop((turn // 8 * 4, 0, *image.size)).save(root / f"{folder}/{index}.png")


def draw(examples: list[Example]) -> Splits:
    """All that `train` does about its splits."""
    splits = split_for_training(examples, 0.1, 0)
    Overlap(splits["val"] + splits["train"], add_seen({}, splits))
    return splits


def measure(name: str, work: Callable[[], Any]) -> Any:
    def peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    start, peak = time.process_time(), peak_megabytes()
    result = work()
    print(f"{name}: {time.process_time() - start:.2f} CPU s, peak memory +{peak_megabytes() - peak:.0f} MB")
    return result


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MEDSEG_CACHE"], root = f"{scratch}/cache", Path(scratch, "data")
        like = sys.argv[sys.argv.index("--like") + 1] if "--like" in sys.argv else None
        write_data_like(root, count, like) if like else write_data(root, count)
        cases = measure("Listing", lambda: read_cases(Folder(path=str(root)), DataSettings()))
        examples = measure("Preparing", lambda: prepare(cases, Stretch(224 if like else 32)))
        splits = measure("Drawing the validation split", lambda: draw(examples))
        pictures = [example.picture() for example in examples]
        measure("Miniatures, as part of preparing", lambda: list(map(miniature_of, pictures)))
        rows = [[example.row for example in splits[name]] for name in ("train", "val")]
        pairs = find_duplicates(dict(enumerate(map(signature_of, pictures))), rows)
        print(f"{len({pair.second for pair in pairs})} of {len(rows[1])} in val have a duplicate in train")
        if "--check" in sys.argv:
            measure("Checking", lambda: check_data(str(root), None, {}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
