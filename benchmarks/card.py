"""Names the GPU, or fails unless both JAX and PyTorch compute on one."""

import sys

import jax
import torch

from benchmarks.race import describe_machine
from benchmarks.rehearsal import REHEARSING

if __name__ == "__main__":
    print(describe_machine())
    seen = {"JAX": jax.default_backend() == "gpu", "PyTorch": torch.cuda.is_available()}
    if REHEARSING:
        print("This is a rehearsal on the CPU, at tiny sizes. Its times mean nothing.")
    elif blind := [name for name, sees in seen.items() if not sees]:
        sys.exit(f"There is no GPU for {' and '.join(blind)}. To try the parts on a CPU, add --rehearse.")
