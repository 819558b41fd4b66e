"""Feed the readers absurd and damaged files, with 256 MB of memory to spare. Linux only.

    python tests/conversion/fuzz.py --minutes 10

Each file must give tensors or a `ConversionError`. Any other error, a refused allocation included, fails.
"""

import argparse
import collections
import io
import itertools
import json
import pickle
import pickletools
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
_NAMES = [
    b"cany\nThing\n",
    b"ccollections\nOrderedDict\n",
    b"ctorch\nFloatStorage\n",
    b"ctorch._utils\n_rebuild_tensor_v2\n",
    b"ctorch._utils\n_rebuild_parameter\n",
    b"ctorch._tensor\n_rebuild_from_type_v2\n",
]
_VALUES = [
    b"N",
    b"K\0",
    b"K\2",
    b"J\xff\xff\xff\x7f",
    b"Vmodule\n",
    b"V_modules\n",
    b")",
    b"]",
    b"}",
    b"\x8f",
]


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


def with_objects(protocol):
    """A tensor among arguments, NumPy's values, and a module that was pickled whole."""
    arguments = argparse.Namespace(folder=Path("data"), scores=np.ones(2), best=np.float32(1), seen={1})
    module = argparse.Namespace(_parameters={"weights": "TENSOR"}, _buffers={}, _modules={"own": arguments})
    arguments.parent = collections.defaultdict(list, model=module, queue=collections.deque([1, 2]))
    content = pickle.dumps({"args": arguments}, protocol)
    steps = list(pickletools.genops(content))
    pieces = [content[a[2] : b[2]] for a, b in itertools.pairwise(steps) if a[0].name != "FRAME"]
    tensor = one_tensor(4, [2, 2]).removeprefix(b"(dVweight\n").removesuffix(b"s.")
    return b"".join(tensor if b"TENSOR" in piece else piece for piece in pieces) + b"."


def random_program(rng, depth=4):
    """Well-formed opcodes that leave one object, and so get past the screening to the stand-ins."""

    def some(count):
        return b"".join(random_program(rng, depth - 1) for _ in range(count))

    if not depth or rng.random() < 0.25:
        return rng.choice([*_NAMES, *_VALUES, b"h\0", b"h\0"])
    name, count = rng.choice(_NAMES), rng.randrange(5)
    forms = [
        lambda: name + b"(" + some(count) + b"t" + rng.choice([b"R", b"\x81", b"}\x92"]),
        lambda: _NAMES[0] + b")R" + some(1) + b"b",
        lambda: some(2) + rng.choice([b"R", b"b", b"a", b"0", b"\x86"]),
        lambda: some(1) + rng.choice([b"q\0", b"Q", b"2\x86"]),
        lambda: (
            rng.choice([b"}", b"]", b"\x8f", name, b"h\0"])
            + b"("
            + some(2)
            + rng.choice([b"u", b"e", b"\x90", b"1"])
        ),
        lambda: b"(" + some(count) + rng.choice([b"t", b"l", b"d", b"o", b"\x91"]),
    ]
    return rng.choice(forms)()


def damaged_files(minutes, seed):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures" / "meta_sam.pth") as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    storages = {
        name.removeprefix("data/"): data for name, data in members.items() if name.startswith("data/")
    }
    small, rng = (one_tensor(4, [2, 2]), {"0": bytes(16)}), random.Random(seed)
    tensors = safetensors.numpy.save({"a": np.ones((2, 2), np.float32), "b": np.ones(3, np.float16)})

    objects = [with_objects(protocol) for protocol in (2, 4)]

    def damage(content):
        content = bytearray(content)
        for _ in range(rng.randint(1, 4)):
            at, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
            patch = rng.choice([rng.randbytes(1), rng.choice(_EXTREMES), content[other : other + 12], b""])
            content[at : at + rng.choice([0, 1, len(patch)])] = patch
        return bytes(content)

    end = time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        container, draw = rng.choice([zipped, legacy]), rng.random()
        if draw < 0.05:
            yield ".pth", container(damage(members["data.pkl"]), storages)
        elif draw < 0.3:
            yield ".pth", container(damage(rng.choice(objects)), small[1])
        elif draw < 0.6:
            yield ".pth", container(b"cany\nThing\n)Rq\x000" + random_program(rng) + b".", {})
        elif draw < 0.75:
            yield ".pth", container(damage(small[0]), small[1])
        elif draw < 0.95:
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
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    contents = one_tensor(4, [2, 2]), with_objects(2), with_objects(4)
    sound = [(".pth", box(each, {"0": bytes(16)})) for box in (zipped, legacy) for each in contents]
    assert not feed(sound)["refused"]
    assert not feed(absurd_files())["read"]
    feed(damaged_files(options.minutes, options.seed))
