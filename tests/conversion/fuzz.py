"""Feed the readers absurd and damaged files, with 256 MB of memory to spare. Linux only.

    python tests/conversion/fuzz.py --cases 100000

Each file must give tensors or a `ConversionError`. Any other error, a refused allocation included, fails.
"""

import argparse
import collections
import io
import json
import pickle
import random
import resource
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from conversion import ConversionError, read_tensors

_SPARE_BYTES = 2**28
_EXTREMES = [b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0" * 4, b"\x8a\x08" + b"\x7f" * 8]


def one_tensor(storage_size, shape):
    """The pickle of a float32 tensor whose storage, `0`, claims `storage_size` elements."""
    storage = f"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI{storage_size}\ntQ"
    sizes, strides = "".join(f"I{n}\n" for n in shape), "I1\n" * len(shape)
    return f"(dVweight\nctorch._utils\n_rebuild_tensor_v2\n({storage}I0\n({sizes}t({strides}ttRs.".encode()


def zipped(content, storages):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", content)
        for key, data in storages.items():
            archive.writestr(f"archive/data/{key}", data)
    return file.getvalue()


def legacy(content, storages):
    preamble = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    return (
        preamble
        + content
        + pickle.dumps(list(storages), 2)
        + b"".join(bytes(8) + s for s in storages.values())
    )


def absurd_files():
    for container in (zipped, legacy):
        for content in (
            one_tensor(2**40, [2**40]),
            one_tensor(4, [2**20, 2**20]),
            b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".",
            b"\x80\x02Nr" + (2**31).to_bytes(4, "little") + b".",
            b"\x80\x04\x95" + (2**40).to_bytes(8, "little") + b"N.",
        ):
            yield ".pth", container(content, {"0": bytes(16)})
    header = json.dumps({"weight": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}).encode()
    yield ".safetensors", len(header).to_bytes(8, "little") + header
    yield ".safetensors", (2**40).to_bytes(8, "little") + header


def damaged_files(count):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures" / "meta_sam.pth") as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    storages = {
        name.removeprefix("data/"): data for name, data in members.items() if name.startswith("data/")
    }
    small, rng = (one_tensor(4, [2, 2]), {"0": bytes(16)}), random.Random(0)
    tensors = safetensors.numpy.save({"a": np.ones((2, 2), np.float32), "b": np.ones(3, np.float16)})

    def damage(content):
        content = bytearray(content)
        for _ in range(rng.randint(1, 4)):
            at, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
            patch = rng.choice([rng.randbytes(1), rng.choice(_EXTREMES), content[other : other + 12], b""])
            content[at : at + rng.choice([0, 1, len(patch)])] = patch
        return bytes(content)

    for _ in range(count):
        container, draw = rng.choice([zipped, legacy]), rng.random()
        if draw < 0.1:
            yield ".pth", container(damage(members["data.pkl"]), storages)
        elif draw < 0.5:
            yield ".pth", container(damage(small[0]), small[1])
        elif draw < 0.9:
            yield ".pth", damage(container(*small))
        else:
            yield ".safetensors", damage(tensors)


def feed(files):
    outcomes, slowest = collections.Counter(), 0.0
    with tempfile.TemporaryDirectory() as folder:
        for suffix, content in files:
            (path := Path(folder, f"weights{suffix}")).write_bytes(content)
            start = time.process_time()
            try:
                for tensor in read_tensors(path).values():
                    np.array(tensor)
                outcomes["read"] += 1
            except ConversionError as error:
                assert not isinstance(error.__cause__, MemoryError), content[:400]
                outcomes["refused"] += 1
            slowest = max(slowest, time.process_time() - start)
            path.unlink()
    print(f"{outcomes['read']} read, {outcomes['refused']} refused; the slowest took {slowest * 1e3:.0f} ms")
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--cases", type=int, default=100_000)
    cases = parser.parse_args().cases
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    sound = [(".pth", container(one_tensor(4, [2, 2]), {"0": bytes(16)})) for container in (zipped, legacy)]
    assert not feed(sound)["refused"]
    assert not feed(absurd_files())["read"]
    feed(damaged_files(cases))
