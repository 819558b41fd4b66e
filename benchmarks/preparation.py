"""The cost of listing and preparing N images: `python -m benchmarks.preparation N [--check]`.

The images are tiny, so the figures are the cost per file, without that of its pixels.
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
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.data.store import prepare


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


def measure(name: str, work: Callable[[], Any]) -> Any:
    def peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    start, peak = time.process_time(), peak_megabytes()
    result = work()
    print(f"{name}: {time.process_time() - start:.1f} CPU s, peak memory +{peak_megabytes() - peak:.0f} MB")
    return result


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MEDSEG_CACHE"], root = f"{scratch}/cache", Path(scratch, "data")
        write_data(root, count)
        cases = measure("Listing", lambda: read_cases(Folder(path=str(root)), DataSettings()))
        measure("Preparing", lambda: prepare(cases, Stretch(32)))
        if "--check" in sys.argv:
            measure("Checking", lambda: check_data(str(root), None, {}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
