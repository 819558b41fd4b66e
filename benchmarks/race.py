"""A race between computations in this process: their agreement, time, memory and share of the machine."""

import contextlib
import ctypes
import importlib.util
import os
import re
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.rehearsal import REHEARSING
from benchmarks.timing import duration, print_table, take_turns, timed
from medseg_jax.allocator import Workspace
from medseg_jax.runtime import devices

# Before any device is opened. The two sides share one chip.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
for name, value in {
    "VISIBLE_CHIPS": "0",
    "CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "PROCESS_BOUNDS": "1,1,1",
}.items():
    os.environ.setdefault(f"TPU_{name}", value)

ON_CPU = jax.default_backend() == "cpu"
DTYPE = devices.compute_dtype("bfloat16" if REHEARSING else "auto")
_ROUNDED = jnp.dtype(jnp.bfloat16) == DTYPE
PEER_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
OURS = "medseg-jax"
MESH = devices.data_mesh()
_EARLY_CALLS = 5


def peer_modes(options):
    """Whether each peer is compiled. PyTorch cannot use a TPU, so there it has none."""
    if options.alone or jax.default_backend() == "tpu" or not importlib.util.find_spec("torch"):
        return {}
    return {"PyTorch": False} | ({} if options.eager else {"PyTorch, compiled": True})


def compile_peer(function):
    import torch

    # A rehearsal traces as for a GPU. Building C++ for the CPU would take minutes, and show nothing more.
    return torch.compile(function, backend="aot_eager" if REHEARSING else "inductor")


def peer_precision():
    import torch

    return torch.autocast(PEER_DEVICE, torch.bfloat16, enabled=_ROUNDED)


def on_peer_device(twin):
    """Frozen matrices are rounded once, as ours are, where autocast would round them at every call."""
    import torch

    for name, weight in twin.named_parameters() if _ROUNDED else ():
        if weight.ndim == 2 and not weight.requires_grad and not re.search("embed|pos", name):
            weight.data = weight.data.to(torch.bfloat16)
    torch.backends.cudnn.benchmark = True  # XLA tunes its convolutions too.
    return twin.to(PEER_DEVICE)


def describe_machine():
    peer = f", PyTorch {sys.modules['torch'].__version__}" if "torch" in sys.modules else ""
    return f"{devices.describe_devices()}, {DTYPE}, JAX {jax.__version__}{peer}"


# The sides share a heap. Finding its place taken, our step would hand the peer's memory back as well.
@mock.patch.object(Workspace, "prepare", lambda _: None)
def race(options, title, candidates, multiply_adds, tolerance=1e-4):
    """Each candidate, ours first, returns its result on the host, and so only once its work is done."""
    print(f"{title}; {describe_machine()}", flush=True)
    first = {name: _first_call(name, run) for name, run in candidates.items()}
    ours, *others = (np.asarray(result, np.float64).ravel() for _, result in first.values())
    error = np.max([0, *(np.linalg.norm(ours - other) / np.linalg.norm(other) for other in others)])

    seconds, notes = take_turns(candidates, options.rounds), {}
    memory = {name: _working_bytes(run, name == OURS) for name, run in candidates.items()}
    for name, times in seconds.items():
        compiling = max(first[name][0] - statistics.median(times), 0)
        notes[name] = f"peak {memory[name] / 1e9:5.2f} GB, {compiling:3.0f} s compiling"
    print_table(seconds, notes)
    rate, limit = 2 * multiply_adds / statistics.median(seconds[OURS]), _matrix_product_rate()
    agreement = f" Outputs differ by {error:.1e}." if others else ""
    print(f"{rate / 1e9:.0f} GFLOP/s, {rate / limit:.0%} of a large product's {limit / 1e9:.0f}.{agreement}")
    if not ON_CPU:
        print("Our peak counts the kernels' trials and XLA's tuning, unless an earlier run has cached both.")
    if not (np.isfinite(ours).all() and error < (5e-2 if _ROUNDED else tolerance)):
        sys.exit(f"The sides do not compute the same thing: the relative error is {error:.1e}.")


def _first_call(name, run):
    """Where calls are cheap, a time is printed at once, in case a later compilation runs out of time."""
    seconds, result = timed(run)
    if REHEARSING or not ON_CPU:
        later = statistics.median(timed(run)[0] for _ in range(_EARLY_CALLS))
        print(f"  {name}: {seconds:.0f} s for the first call, then {duration(later)}", flush=True)
    return seconds, result


def _working_bytes(run, ours):
    """On a CPU, how far one call raises the resident size. Elsewhere, the device's peak, with weights."""
    if ON_CPU:
        with contextlib.suppress(OSError, AttributeError):  # Only Linux with glibc can tell.
            time.sleep(1)  # JAX frees a call's temporaries after it has returned the result.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = _resident("VmRSS")
            run()
            return _resident("VmHWM") - before
        return float("nan")
    if ours:
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    cuda = sys.modules["torch"].cuda
    cuda.reset_peak_memory_stats()
    run()
    return cuda.max_memory_allocated()


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _matrix_product_rate():
    side, product = 256 if REHEARSING else 2048 if ON_CPU else 8192, jax.jit(jnp.matmul)
    x = jax.random.normal(jax.random.key(0), (side, side), DTYPE)
    best = min(timed(lambda: product(x, x).block_until_ready())[0] for _ in range(8))
    return 2 * side**3 / best
