"""Jobs of real processes, on simulated devices and on loopback."""

import json
import os
import socket
import subprocess
import sys
import time

PATIENCE_SECONDS = 300


def start(arguments, processes=1, devices=1, heartbeat_seconds=10):
    """Runs `python *arguments` as a job, with `devices` in each process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def environment(index):
        own = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices}
        own["MEDSEG_HEARTBEAT_SECONDS"] = heartbeat_seconds
        if processes > 1:
            own |= {
                "JAX_COORDINATOR_ADDRESS": address,
                "JAX_NUM_PROCESSES": processes,
                "JAX_PROCESS_ID": index,
            }
        return os.environ | {name: str(value) for name, value in own.items()}

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *map(str, arguments)]
    return [subprocess.Popen(command, env=environment(index), **pipes) for index in range(processes)]


def finish(job, status=0):
    """Each process's output, once all have ended with `status`."""
    try:
        outputs = [process.communicate(timeout=PATIENCE_SECONDS)[0] for process in job]
    finally:
        for process in job:
            process.kill()
    assert status is None or [process.returncode for process in job] == [status] * len(job), outputs
    return outputs


def history(run):
    file = run / "history.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def wait_until(condition, job):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline and all(p.poll() is None for p in job), finish(job, None)
        time.sleep(0.002)
