"""Models as each release stored them must go on giving the same logits.

A file in `released/` has a model's `model.json`, its tensors' shapes, and the logits that it gave, with
weights that are drawn here from their names. Never edit one: add another for a new format.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import medseg_jax
from medseg_jax.array_cache import fingerprint
from tests.support import relative_error

RELEASED = sorted((Path(__file__).parent / "released").glob("*.json"))


def sample_logits(record, folder):
    def draw(name, shape):
        # The legacy generator's stream is frozen across NumPy's versions.
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        positive = name.endswith(("scale", "var"))
        return np.asarray(
            np.exp(noise / 5) if positive else noise / np.sqrt(np.prod(shape[:-1]) + 9), np.float32
        )

    tensors = {name: draw(name, [int(n) for n in shape.split()]) for name, shape in record["shapes"].items()}
    safetensors.numpy.save_file(tensors, folder / "weights.safetensors")
    (folder / "model.json").write_text(json.dumps(record["model.json"]))
    image = np.random.RandomState(0).randint(0, 256, (50, 70, 3), np.uint8)
    return medseg_jax.load(folder).logits(image, "Two dark lesions.")[::10, ::10]


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.stem)
def test_a_released_model_gives_the_logits_it_gave(file, tmp_path):
    record = json.loads(file.read_text("utf-8"))
    actual, expected = sample_logits(record, tmp_path), np.array(record["logits"])
    assert relative_error(actual - expected.mean(), expected - expected.mean()) < 1e-2


def test_the_hashes_that_runs_record_do_not_drift():
    assert (
        fingerprint(b"scan", [("a", None)], np.arange(3, dtype=np.uint8))
        == "0b7ad18c9ee20368f01e3292a726f109"
    )
