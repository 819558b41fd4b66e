"""Where a computation's time goes on the device, by JAX's profiler."""

import collections
import re
import sys
import tempfile
from pathlib import Path

import jax

_CALLS, _LINES = 5, 20


def print_longest_kernels(run):
    """`run` returns only once its work is done."""
    run()
    settings = jax.profiler.ProfileOptions()
    settings.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=settings):
            for _ in range(_CALLS):
                run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        launches = list(_launches(jax.profiler.ProfileData.from_file(str(file))))
    if not launches:
        sys.exit("The profiler saw no kernels. On a GPU it needs CUPTI.")
    total = sum(milliseconds for _, milliseconds in launches)
    print(f"A call launches {len(launches) // _CALLS} kernels, which take {total / _CALLS:.2f} ms.")
    _print_table(
        "Kinds of kernel", [(re.sub(r"[._]+\d+$", "", name), time) for name, time in launches], total
    )
    _print_table("Kernels", launches, total)


def _launches(profile):
    """Each one's name and milliseconds. A CPU has no streams, and marks its operations instead."""
    on_cpu = jax.default_backend() == "cpu"
    for plane in profile.planes:
        for line in plane.lines:
            on_device = plane.name.startswith("/device:") and line.name.startswith(("Stream", "XLA Ops"))
            for event in line.events:
                if on_device or (on_cpu and "hlo_op" in dict(event.stats)):
                    yield event.name, event.duration_ns / 1e6


def _print_table(title, launches, total):
    times, counts = collections.Counter(), collections.Counter(name for name, _ in launches)
    for name, milliseconds in launches:
        times[name] += milliseconds
    print(f"\n{title}")
    for name, time in times.most_common(_LINES):
        print(f"{time / _CALLS:8.3f} ms {time / total:6.1%} {counts[name] / _CALLS:5.0f} × {name[:80]}")
