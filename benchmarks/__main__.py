"""Time medseg-jax against PyTorch, side by side, on whatever device JAX finds. It needs no download.

Each row runs in a process of its own, with random weights, and fails if the two sides' outputs disagree.
"""

import argparse
import importlib
import subprocess
import sys

from medseg_jax import allocator

# Each row's module and function, and the function's arguments. No change was tuned on the rows named "other".
ROWS = {
    "l3seg-train": ("l3seg", "train", {}),
    "l3seg-train-1": ("l3seg", "train", {"batch_size": 1}),
    "l3seg-train-other": ("l3seg", "train", {"batch_size": 12, "image_size": 288}),
    "l3seg-batches": ("l3seg", "batch_sizes", {}),
    "l3seg-infer": ("l3seg", "infer", {}),
    "l3seg-infer-1": ("l3seg", "infer", {"batch_size": 1}),
    "l3seg-infer-other": ("l3seg", "infer", {"batch_size": 12, "image_size": 288}),
    "m2ib": ("vilmedsam", "attribute", {}),
    "sam": ("vilmedsam", "encode", {}),
    "decoder": ("vilmedsam", "decode", {}),
    "vilmedsam-infer": ("vilmedsam", "infer", {}),
    "vilmedsam-infer-other": ("vilmedsam", "infer", {"batch_size": 4, "image_size": 512}),
    "vilmedsam-train": ("vilmedsam", "train", {}),
    "vilmedsam-train-other": ("vilmedsam", "train", {"batch_size": 4, "image_size": 512}),
    "kernels": ("kernels", "compare", {}),
    "l3seg-profile": ("l3seg", "profile", {}),
    "l3seg-bfloat16": ("learning", "compare", {"family": "l3seg"}),
    "vilmedsam-bfloat16": ("learning", "compare", {"family": "vilmedsam"}),
    "epoch": ("epoch", "compare", {}),
    "host": ("host", "keep_up", {}),
    "loader": ("loader", "rates", {}),
    "help": ("commands", "show_help", {}),
    "data": ("commands", "data", {}),
    "commands": ("commands", "train_and_predict", {}),
    "whole-run": ("commands", "whole_run", {}),
    "python-train": ("commands", "train_from_python", {}),
    "python-predict": ("commands", "predict_from_python", {}),
    "convert": ("commands", "convert", {}),
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument(
        "--rounds", type=int, help="timed turns for each side; by default 3 to 15, by their cost"
    )
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--alone", action="store_true", help="leave out PyTorch")
    parser.add_argument("--no-kernels", action="store_true", help="take the plain forms, without a trial")
    parser.add_argument(
        "--sam", choices=["base", "large", "huge"], help="by default base on a CPU, else huge"
    )
    parser.add_argument("--source", help="the model for the convert row, in place of a random one")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"{unknown.pop()} is not among the rows: {', '.join(ROWS)}")

    if len(options.rows) != 1:
        flags = [argument for argument in sys.argv[1:] if argument not in options.rows]
        command = [sys.executable, "-m", "benchmarks", *flags]
        failed = [row for row in options.rows or ROWS if subprocess.run([*command, row]).returncode]
        sys.exit(f"These rows failed: {', '.join(failed)}" if failed else 0)
    module, function, arguments = ROWS[options.rows[0]]
    allocator.keep_freed_memory()  # As the command and `load` do. The peers get the same.
    print(f"\n== {options.rows[0]}", flush=True)
    getattr(importlib.import_module(f"benchmarks.{module}"), function)(options, **arguments)


if __name__ == "__main__":
    main()
