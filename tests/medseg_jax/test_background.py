"""The work that goes on beside the steps. Events set its order, so nothing here depends on speed."""

import errno
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from medseg_jax import UserError
from medseg_jax.data.batch import stack
from medseg_jax.evaluation import scoring as evaluator
from medseg_jax.models.l3seg.model import L3SegModel
from medseg_jax.models.registry import build_model, load_recipe
from medseg_jax.runtime import cluster
from medseg_jax.runtime.threads import hand_over
from medseg_jax.storage import array_cache
from medseg_jax.storage.array_cache import ArrayCache
from medseg_jax.training import loop
from medseg_jax.training.checkpoints import Checkpoints, EarlyStopping
from medseg_jax.training.journal import RunJournal
from medseg_jax.training.milestones import SCORING_STEPS, Milestone, Milestones
from medseg_jax.training.recorder import STEPS_IN_FLIGHT, StepRecorder
from medseg_jax.training.saver import Saver, Snapshot
from tests.medseg_jax.runs import assert_same_run, before_step

PATIENCE_SECONDS = 120


def precede(monkeypatch, owner, name, action):
    function = getattr(owner, name)

    def preceded(*arguments):
        action()
        return function(*arguments)

    monkeypatch.setattr(owner, name, preceded)


def wait_for(event):
    assert event.wait(PATIENCE_SECONDS)


def test_steps_wait_for_no_log_score_or_checkpoint_and_build_no_batch(
    medseg, train_command, trained_run, tmp_path, monkeypatch
):
    begun, batch_threads = {step: threading.Event() for step in (1, 4, 12, 24)}, set()
    for step, event in begun.items():
        before_step(monkeypatch, step, lambda _, event=event: event.set())
    precede(monkeypatch, RunJournal, "step", lambda: wait_for(begun[4]))
    precede(monkeypatch, evaluator, "measure", lambda: wait_for(begun[12]))
    precede(monkeypatch, Checkpoints, "save", lambda: wait_for(begun[24]))

    def note_thread():
        if begun[1].is_set() and not begun[24].is_set():
            batch_threads.add(threading.current_thread())

    precede(monkeypatch, L3SegModel, "batch", note_thread)
    medseg(*train_command, "--out", tmp_path)
    assert batch_threads and threading.current_thread() not in batch_threads
    assert_same_run(tmp_path, trained_run)
    assert set(os.listdir(tmp_path / "checkpoints")) == set(os.listdir(trained_run / "checkpoints"))


@pytest.mark.parametrize(
    ("owner", "name"), [(L3SegModel, "batch"), (RunJournal, "step"), (evaluator, "measure")]
)
def test_a_failure_in_a_thread_ends_the_run(medseg, train_command, tmp_path, monkeypatch, owner, name):
    def fail():
        raise UserError("It broke.")

    before_step(monkeypatch, 2, lambda _: precede(monkeypatch, owner, name, fail))
    assert "It broke." in medseg(*train_command, "--out", tmp_path, fails=True)
    assert not (tmp_path / "model-last").exists()


def test_a_best_model_that_did_not_follow_its_checkpoint_is_written_on_resuming(
    medseg, train_command, trained_run, tmp_path, monkeypatch
):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device", str(tmp_path))

    with monkeypatch.context() as patch:
        precede(patch, loop, "save_model", fail)
        assert "is full" in medseg(*train_command, "--out", tmp_path, fails=True)
    assert len(os.listdir(tmp_path / "checkpoints")) == 1 and not (tmp_path / "model").exists()
    found = []
    before_step(monkeypatch, 1, lambda _: found.append((tmp_path / "model/model.json").exists()))
    medseg(*train_command, "--out", tmp_path)
    assert found == [True]
    assert_same_run(tmp_path, trained_run)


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
    monkeypatch.setattr(cluster, "is_shared", lambda: True)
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


def test_a_buckets_maps_are_fetched_side_by_side_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path))
    recipe, rng = load_recipe("vilmedsam-tiny", {"model.attribution": "rollout"}), np.random.default_rng(0)
    model = build_model(recipe)
    shapes = model.preprocessing.layout()
    rows = [
        {name: rng.integers(1, 255, shape).astype(dtype) for name, (shape, dtype) in shapes.items()}
        | {"given_map": np.full(shapes["given_map"][0], np.nan)}
        for _ in range(4)
    ]
    expected = model.batch(stack(rows), ["lung"] * 4)["map"]

    monkeypatch.setattr(array_cache, "is_local", lambda _: False)
    model, together, reads = build_model(recipe), threading.Barrier(4), []
    precede(
        monkeypatch, ArrayCache, "_read_or_compute", lambda: reads.append(together.wait(PATIENCE_SECONDS))
    )
    for _ in range(2):
        np.testing.assert_array_equal(model.batch(stack(rows), ["lung"] * 4)["map"], expected)
    assert len(reads) == 4


def test_threads_get_their_own_prompts_features():
    recipe, prompts = load_recipe("l3seg-tiny"), [f"lesion number {index}" for index in range(16)]
    alone, shared = (build_model(recipe).prompts for _ in range(2))
    expected = np.concatenate([alone([prompt])[0] for prompt in prompts])
    with ThreadPoolExecutor(8) as pool:
        found = np.concatenate(list(pool.map(lambda prompt: shared([prompt])[0], prompts * 20)))
    np.testing.assert_array_equal(found, np.tile(expected, (20, 1, 1)))
