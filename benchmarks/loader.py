"""Preparing a folder and reading it back in training batches, at 224 pixels.

python -m benchmarks.loader DATA
"""

import argparse
import os
import tempfile
import time

from medseg_jax import allocator
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.loader import plan_batches, read_batches
from medseg_jax.data.store import prepare
from medseg_jax.models.preprocessing import Stretch
from medseg_jax.settings import DataSettings, Folder

BATCH_SIZE, STEPS = 32, 200


def rate(title, images, work):
    start = time.perf_counter()
    result = work()
    print(f"{title:<24}{images / (time.perf_counter() - start):8.0f} images/s")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    cases = read_cases(Folder(path=parser.parse_args().data), DataSettings())
    allocator.keep_freed_memory()
    with tempfile.TemporaryDirectory() as os.environ["MEDSEG_CACHE"]:
        rate("Preparing", len(cases), lambda: prepare(cases, Stretch(224)))
        examples = rate("Finding it prepared", len(cases), lambda: prepare(cases, Stretch(224)))
        batches = read_batches(plan_batches(examples, BATCH_SIZE, 0, STEPS))
        rate("Loading batches", BATCH_SIZE * STEPS, lambda: sum(1 for _ in batches))


if __name__ == "__main__":
    main()
