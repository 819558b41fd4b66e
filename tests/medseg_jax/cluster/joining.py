"""Joins a job beside the fake driver at the path given, and prints the GPUs that JAX would open."""

import os
import sys

import jax

import medseg_jax
from medseg_jax.runtime import cluster, gpus
from medseg_jax.runtime.failures import ending_job_on_failure

if __name__ == "__main__":
    gpus._DRIVER, gpus._wants_cuda = sys.argv[1], lambda: True
    with ending_job_on_failure():
        medseg_jax.join_job()
    host, visible = (
        os.environ.get("SLURMD_NODENAME", "node1"),
        os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3"),
    )
    own = [visible.split(",")[int(n)] for n in jax.config.values["jax_cuda_visible_devices"].split(",")]
    shares = cluster.gather(f"{host}:{','.join(own)}")
    if cluster.is_leader():
        print("GPUs", *shares)
