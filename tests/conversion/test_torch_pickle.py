import argparse
import collections
import contextlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conversion import ConversionError, read_tensors
from tests.conversion.support import FIXTURES

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture(scope="module")
def new_file(tmp_path_factory):
    """Tensors map their file, so each case needs a file of its own."""
    return lambda: tmp_path_factory.mktemp("pickle") / "weights.pth"


def save(content, path, zipped, **options):
    torch.save(content, path, _use_new_zipfile_serialization=zipped, **options)
    return path


@both_formats
@given(
    shape=st.lists(st.integers(0, 5), max_size=4),
    dtype=st.sampled_from(DTYPES),
    protocol=st.sampled_from([2, 4]),
)
def test_it_reads_what_torch_saves(new_file, zipped, shape, dtype, protocol):
    tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    tensors = {"plain": tensor, "reversed axes": tensor.permute(tuple(reversed(range(len(shape)))))}
    tensors |= {"strided": tensor.flatten()[1::2], "broadcast": tensor.expand(2, *shape)}
    read = read_tensors(save(tensors, new_file(), zipped, pickle_protocol=protocol))
    assert read.keys() == tensors.keys()
    for name, expected in tensors.items():
        assert read[name].dtype.name == str(dtype).removeprefix("torch.")
        np.testing.assert_array_equal(read[name].astype(np.float64), expected.double().numpy(), strict=True)


@both_formats
def test_nested_containers_give_dotted_names(new_file, zipped):
    loop = [torch.nn.Parameter(torch.ones(2))]
    loop.append(loop)
    content = {"model": torch.nn.Linear(2, 3).state_dict(), "epoch": 4, "extra": loop}
    assert list(read_tensors(save(content, new_file(), zipped))) == ["model.weight", "model.bias", "extra.0"]


@both_formats
def test_nothing_in_the_file_runs(new_file, zipped):
    path = new_file()

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "ran"),)

    content = {"weight": torch.ones(1), "hook": MakesFolder()}
    assert list(read_tensors(save(content, path, zipped))) == ["weight"]
    assert not (path.parent / "ran").exists()


def test_nothing_that_the_file_names_is_imported(new_file, monkeypatch):
    path = new_file()
    (path.parent / "planted.py").write_text("class Settings: pass")
    monkeypatch.syspath_prepend(path.parent)
    save({"weight": torch.ones(1), "args": __import__("planted").Settings()}, path, True)
    del sys.modules["planted"]
    assert list(read_tensors(path)) == ["weight"] and "planted" not in sys.modules


class AttributeDict(dict):
    """As `easydict` and Lightning have."""


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_objects_of_any_class_may_lie_beside_and_around_the_weights(new_file, zipped, protocol):
    arguments = argparse.Namespace(
        out=FIXTURES, dtype=torch.float16, seen={1}, last=collections.deque([1, 2])
    )
    arguments.parent = arguments
    noted = torch.ones(3)
    noted.note = "an attribute"
    scores = {np.int64(1): np.float64(0.9), "all": np.arange(3), "random": np.random.default_rng(0)}
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    content = AttributeDict(args=arguments, scores=scores, noted=noted, model=module)
    read = read_tensors(save(content, new_file(), zipped, pickle_protocol=protocol))
    np.testing.assert_equal(
        read, {"noted": np.ones(3)} | {f"model.{n}": t.numpy() for n, t in module.state_dict().items()}
    )


def test_a_tensor_that_cannot_be_read_is_not_passed_over(new_file):
    with pytest.raises(ConversionError, match="kind of tensor that cannot be read"):
        read_tensors(save({"weight": torch.ones(2).to(torch.float8_e4m3fn)}, new_file(), True))


@both_formats
@given(share=st.floats(0.01, 0.99))
def test_a_truncated_file_is_refused(new_file, zipped, share):
    path = save({"weight": torch.ones(500)}, new_file(), zipped)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ConversionError, match="truncated or damaged"):
        read_tensors(path)


@both_formats
@settings(max_examples=150)
@given(edits=st.lists(st.tuples(st.integers(0, 599), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_bytes_give_our_error_or_tensors_within_the_file(new_file, zipped, edits):
    path = save({"a": torch.ones(100), "b": torch.ones(4, 5).T}, new_file(), zipped)
    content = bytearray(path.read_bytes())
    for position, value in edits:
        content[position] = value
    path.write_bytes(content)
    with contextlib.suppress(ConversionError):
        assert all(np.array(tensor).nbytes < 2**28 for tensor in read_tensors(path).values())


def test_a_pickle_that_torch_did_not_write_is_refused(new_file):
    (path := new_file()).write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(ConversionError, match=r"not one written by torch\.save"):
        read_tensors(path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_absurd_sizes_are_refused_under_a_memory_cap():
    subprocess.run([sys.executable, FIXTURES.parent / "fuzz.py", "--minutes", "0.005"], check=True)


def test_tuples_that_would_take_forever_to_hash_are_refused(tmp_path):
    """In a process of its own, since without the guard these hang or overflow the C stack."""
    memoised = b"q\x00h\x00\x86"  # The tuple on the stack, paired with itself.
    keys = {
        "deep": b")" + b"\x85" * 500_000,
        "shared": b")" + memoised * 60,
        "copied": b")" + b"2\x86" * 60,
        "appended": b")" + (memoised + b"(e") * 60,
    }
    for name, key in keys.items():
        (tmp_path / name).write_bytes(b"\x80\x02}" + key + b"Ns.")
    code = """
import sys, pytest, conversion
for file in sys.argv[1:]:
    pytest.raises(conversion.ConversionError, conversion.read_tensors, file).match("nested or shared")
"""
    subprocess.run([sys.executable, "-c", code, *tmp_path.iterdir()], check=True, timeout=60)


@both_formats
def test_long_tuples_and_tuple_keys_may_lie_beside_the_weights(new_file, zipped):
    content = {"weight": torch.ones(1), "classes": tuple(range(20_000)), (1, 2): torch.Size([3])}
    assert list(read_tensors(save(content, new_file(), zipped))) == ["weight"]


def test_a_tensor_far_larger_than_its_storage_is_refused(new_file):
    with pytest.raises(ConversionError, match="larger than its storage"):
        read_tensors(save({"weight": torch.ones(1).expand(10**6, 10**6)}, new_file(), True))
