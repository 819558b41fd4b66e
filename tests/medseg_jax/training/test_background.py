"""The work that goes on beside the steps. Events set its order, so nothing here depends on speed."""

import errno
import functools
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.summary.writer.record_writer import RecordWriter

import medseg_jax
from medseg_jax import UserError
from medseg_jax.data.batch import Rows, stack
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.models.registry import load_recipe, this_machine
from medseg_jax.models.vilmedsam.model import ViLMedSAMModel
from medseg_jax.runtime.threads import hand_over
from medseg_jax.storage.array_cache import ArrayCache
from medseg_jax.training.checkpoints import EarlyStopping
from medseg_jax.training.milestones import SCORING_STEPS, Milestone, Milestones
from medseg_jax.training.recorder import STEPS_IN_FLIGHT, StepRecorder
from medseg_jax.training.saver import Saver, Snapshot
from tests.medseg_jax import tiny
from tests.medseg_jax.runs import assert_same_run

pytestmark = pytest.mark.usefixtures("without_charts")
PATIENCE_SECONDS = 120
# A run records its model's code with all that it refers to, but does not look inside one of these.
CURRENT = mock.sentinel.current


class Watch:
    """Counts the steps that have begun, and from the first on, runs an action before each kind of work."""

    def __init__(self):
        self.steps, self.actions = 0, {}
        self.begun = {step: threading.Event() for step in range(1, 25)}

    def begin_step(self):
        self.steps += 1
        self.before("step")
        self.begun[self.steps].set()

    def before(self, work):
        if self.steps and work in self.actions:
            self.actions[work]()


class WatchedStretch(Stretch):
    def restore(self, *arguments):
        CURRENT.watch.before("scoring")
        return super().restore(*arguments)


class Watched(tiny.Tiny):
    @functools.cached_property
    def preprocessing(self):
        return WatchedStretch(self.settings.image_size)

    def apply(self, variables, batch, *, train=False, key=None):
        if train:
            jax.debug.callback(CURRENT.watch.begin_step)
        return super().apply(variables, batch, train=train, key=key)

    def batch(self, rows):
        CURRENT.watch.before("batching")
        return super().batch(rows)

    def provenance(self, load_all=False):
        CURRENT.watch.before("saving a model")
        return super().provenance(load_all)


@pytest.fixture
def watch(monkeypatch):
    """Over the `Watched` model, and over the libraries that write logs and checkpoints."""

    def precede(owner, name, work):
        def preceded(*arguments, **options):
            watch.before(work)
            return function(*arguments, **options)

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, preceded)

    CURRENT.watch = watch = Watch()
    precede(RecordWriter, "write", "logging")
    precede(ocp.CheckpointManager, "save", "checkpointing")
    return watch


@pytest.fixture
def train(phantoms, tmp_path):
    return functools.partial(medseg_jax.train, Watched, phantoms, tmp_path, tiny.SETTINGS)


def wait_for(event):
    assert event.wait(PATIENCE_SECONDS)


def test_steps_wait_for_no_log_score_or_checkpoint_and_build_no_batch(train, watch, tiny_run, tmp_path):
    def note_thread():
        if watch.steps < 24:
            batch_threads.add(threading.current_thread())

    batch_threads, waits = set(), {"logging": 4, "scoring": 12, "checkpointing": 24}
    watch.actions = {work: functools.partial(wait_for, watch.begun[step]) for work, step in waits.items()}
    watch.actions["batching"] = note_thread
    train()
    assert batch_threads and threading.current_thread() not in batch_threads
    assert_same_run(tmp_path, tiny_run)
    assert set(os.listdir(tmp_path / "checkpoints")) == set(os.listdir(tiny_run / "checkpoints"))


@pytest.mark.parametrize("work", ["batching", "logging", "scoring"])
def test_a_failure_in_a_thread_ends_the_run(train, watch, tmp_path, work):
    def fail():
        raise UserError("It broke.")

    watch.actions[work] = fail
    with pytest.raises(UserError, match="It broke"):
        train()
    assert not (tmp_path / "model-last").exists()


def test_a_best_model_that_did_not_follow_its_checkpoint_is_written_on_resuming(
    train, watch, tiny_run, tmp_path
):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device", str(tmp_path))

    watch.actions["saving a model"] = fail
    with pytest.raises(UserError, match="is full"):
        train()
    assert len(os.listdir(tmp_path / "checkpoints")) == 1 and not (tmp_path / "model").exists()
    found, watch.steps = [], 0
    watch.actions = {"step": lambda: found.append((tmp_path / "model/model.json").exists())}
    train()
    assert found[0]
    assert_same_run(tmp_path, tiny_run)


def test_a_slow_disk_skips_only_snapshots_that_would_be_deleted():
    writing, free, events = threading.Event(), threading.Event(), []

    def write(snapshot):
        writing.set()
        wait_for(free)
        events.append(snapshot.step)

    with Saver(lambda: events.append("flush"), write) as saver:
        for step, best_step in enumerate([1, 2, 3, 3, 3, 3, 7], start=1):
            saver.submit(Snapshot(step, None, EarlyStopping(best_step=best_step), is_urgent=True))
            wait_for(writing)
        free.set()
    # Should the run be killed before 7 is written, it resumes from 6, whose best model is that of 3.
    assert events[-8:] == ["flush", 1, "flush", 3, "flush", 6, "flush", 7]


def test_a_new_best_is_written_unprompted_but_a_quick_succession_of_them_is_thinned(monkeypatch):
    def save_bests(steps, written):
        for step in steps:
            saver.submit(Snapshot(step, None, EarlyStopping(best_step=step), is_urgent=False))
            written.wait(0.01)

    steps, written = [], threading.Event()
    monkeypatch.setattr("medseg_jax.training.saver._SECONDS_BETWEEN_FLUSHES", PATIENCE_SECONDS)
    with Saver(lambda: None, lambda snapshot: steps.append(snapshot.step)) as saver:
        save_bests(range(1, 6), written)
    assert steps == [4, 5]
    monkeypatch.setattr("medseg_jax.training.saver._SECONDS_BETWEEN_FLUSHES", 0.01)
    with Saver(lambda: None, lambda _: written.set()) as saver:
        save_bests([1], written)
        wait_for(written)


def test_only_two_long_steps_are_queued_so_that_a_signal_need_not_wait_for_more(monkeypatch):
    monkeypatch.setattr("medseg_jax.training.recorder._LONG_STEP_SECONDS", 0)
    with StepRecorder(lambda _: time.sleep(0.01)) as recorder:
        recorder.record(1, {"loss": 0})
        recorder.wait(1)
        for step in range(2, STEPS_IN_FLIGHT):
            recorder.record(step, {"loss": 0})
            assert recorder.logged_step >= step - 2


@pytest.mark.parametrize("is_quick", [True, False])
def test_processes_conclude_at_the_same_steps_however_quick_their_threads_are(monkeypatch, is_quick):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr("jax._src.distributed.global_state.num_processes", 2)
    recorder = types.SimpleNamespace(logged_step=99 * is_quick, wait=lambda _: None)
    scoring, concluded = types.SimpleNamespace(is_done=lambda: is_quick), {}
    milestones = Milestones(recorder, lambda milestone: concluded.update({milestone.step: step}))
    for step in range(1, 50):
        if step in (1, 10, 12):
            milestones.add(Milestone(step, None, True, scoring=scoring if step == 10 else None))
        milestones.conclude_ripe(step)
    assert concluded == {1: 1 + STEPS_IN_FLIGHT, 10: 10 + SCORING_STEPS, 12: 10 + SCORING_STEPS}


def test_handing_over_keeps_order_and_stops_with_its_consumer():
    assert hand_over(range(50), list, backlog=2).result() == list(range(50))
    items = iter(range(50))
    with pytest.raises(ZeroDivisionError):
        hand_over(items, lambda received: 1 / next(received), backlog=2).result()
    assert next(items) < 6


def test_threads_that_want_one_array_compute_it_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path))
    cache, together, computed = ArrayCache("test"), threading.Barrier(8), []

    def get(index):
        together.wait(PATIENCE_SECONDS)
        return cache.get([index % 2], lambda: computed.append(index % 2) or np.array(index % 2))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(get, range(8))) == [0, 1] * 4
    assert sorted(computed) == [0, 1]


@pytest.mark.skipif(bool(find_spec("tensorflow")), reason="with TensorFlow, epath would pass the stand-in by")
def test_a_buckets_maps_are_fetched_side_by_side_and_only_once(monkeypatch):
    class Bucket(MemoryFileSystem):
        def _open(self, path, mode="rb", *arguments, **options):
            if together and path.endswith(".npy") and "r" in mode:
                reads.append(together.wait(PATIENCE_SECONDS))
            return super()._open(path, mode, *arguments, **options)

    together, reads = None, []
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: Bucket())
    monkeypatch.setenv("MEDSEG_CACHE", "gs://in-memory/cache")
    recipe, rng = load_recipe("vilmedsam-tiny", {"model.attribution": "rollout"}), np.random.default_rng(0)
    model = ViLMedSAMModel(recipe, this_machine(recipe))
    shapes = model.preprocessing.layout()
    items = [
        {name: rng.integers(1, 255, shape).astype(dtype) for name, (shape, dtype) in shapes.items()}
        | {"given_map": np.full(shapes["given_map"][0], np.nan)}
        for _ in range(4)
    ]
    rows = Rows(stack(items), ["lung"] * 4)
    expected = model.batch(rows).maps["attribution"]

    model, together = ViLMedSAMModel(recipe, this_machine(recipe)), threading.Barrier(4)
    for _ in range(2):
        np.testing.assert_array_equal(model.batch(rows).maps["attribution"], expected)
    assert len(reads) == 4
