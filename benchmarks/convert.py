"""`medseg convert` against `transformers` loading a model and saving it again, each as a whole process.

    python benchmarks/convert.py [SOURCE] [--rounds N]

Peak memory is the process's resident set, mapped files included, as Linux counts it.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

from timing import compare

from conversion.sources import fetch

_PEER = "import sys, transformers as t; t.AutoModel.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("source", nargs="?", default="facebook/sam-vit-huge")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    repository = fetch(options.source)
    commands = {
        "medseg convert": ["-m", "medseg_jax", "convert", str(repository.path), "--out"],
        "transformers": ["-c", _PEER, str(repository.folder)],
    }
    if repository.file:  # `transformers` reads only its own folders.
        del commands["transformers"]
    peaks = dict.fromkeys(commands, 0)

    def run(name: str) -> None:
        with tempfile.TemporaryDirectory() as out:
            process = subprocess.Popen([sys.executable, *commands[name], out], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{name} failed.")
        peaks[name] = max(peaks[name], usage.ru_maxrss * 1024)

    compare({name: functools.partial(run, name) for name in commands}, options.rounds)
    size = repository.weights().stat().st_size
    for name, peak in peaks.items():
        print(f"{name}: {peak / 1e9:.2f} GB at most, {peak / size:.2f}× the file's {size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
