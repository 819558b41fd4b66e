"""SIGKILL at random moments."""

import multiprocessing
import os
import random
import time

import pytest

from tests.medseg_jax.cluster import jobs
from tests.medseg_jax.runs import assert_same_run


def train(arguments, cache):
    from medseg_jax import cli

    os.environ["MEDSEG_CACHE"] = cache
    cli.run(arguments)


@pytest.mark.lengthy
def test_a_run_killed_twenty_times_ends_as_if_it_never_was(train_command, trained_run, tmp_path):
    run, cache, rng = tmp_path / "run", tmp_path / "cache", random.Random(0)
    arguments = [*train_command, "--set=checkpoint.every_steps=2", "--out", str(run)]
    # Each attempt is forked from a server that has already done the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["medseg_jax.training.train", "pytest"])

    def unfinished():
        found = [*cache.glob("entries/*/*/.incomplete*"), *run.glob("checkpoints/*-tmp*")]
        return {(path, os.stat(path).st_mtime_ns) for path in found}

    def kill_when(moment, within):
        """Whether the kill left a save or a preparation half done."""
        earlier, process = unfinished(), context.Process(target=train, args=(arguments, str(cache)))
        started = time.time()
        process.start()
        while not settled(lambda: moment(earlier, started)):
            assert process.is_alive()
            time.sleep(0.002)
        time.sleep(rng.uniform(0, within))
        process.kill()
        process.join()
        assert process.exitcode == -9
        return bool(unfinished() - earlier)

    def settled(condition):
        try:
            return condition()
        except FileNotFoundError:
            return False

    def writing(earlier, _):
        return unfinished() - earlier

    def past(step):
        return lambda _, start: (
            os.stat(run / "history.jsonl").st_mtime > start and len(jobs.history(run)) >= step
        )

    during_preparation = [kill_when(writing, 0.02) for _ in range(2)]
    for _ in range(4):
        kill_when(lambda *_: True, 3)
    during_saves = []
    for index, step in enumerate(sorted(rng.sample(range(2, 25), 10))):
        kill_when(past(step), 0.05)
        if index in (0, 2, 4, 6):
            during_saves.append(kill_when(writing, 0.05))
    assert any(during_preparation) and any(during_saves)

    last = context.Process(target=train, args=(arguments, str(cache)))
    last.start()
    last.join()
    assert last.exitcode == 0
    assert_same_run(run, trained_run)
    assert not list(run.rglob("*.partial")) and not (run / "damaged-checkpoints").exists()
