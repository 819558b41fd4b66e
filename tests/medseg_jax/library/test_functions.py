"""`train`, `evaluate`, `score` and `predict_each`."""

import json
import re
import signal
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
from PIL import Image

import medseg_jax
from medseg_jax import UserError
from tests.medseg_jax.library.support import SCANS, TEST, discs, lines, losses, train

IMAGES, MASKS = ([scan[name] for scan in TEST] for name in ("image", "mask"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "pixels"


@pytest.fixture(scope="module")
def segmenter(run):
    return train(run)


class Wrapping:
    """A data set that only its length ends, with a table's shape."""

    def __init__(self, items):
        self.items, self.shape = items, (len(items), 4)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index % len(self)]


def in_one_buffer(arrays):
    buffer = np.empty_like(arrays[0])
    for array in arrays:
        buffer[:] = array
        yield buffer


def shared_part(scores, other):
    return {key: scores[key] for key in scores.keys() & other.keys() - {"job"}}


def test_the_returned_model_is_the_saved_one(segmenter, run):
    np.testing.assert_array_equal(segmenter.logits(IMAGES[0]), medseg_jax.load(run).logits(IMAGES[0]))
    best = max(line["dice_pooled"] for line in lines(run / "validation.jsonl"))
    assert segmenter.validation["dice_pooled"] == best > 0.6


def test_scoring_the_predictions_equals_evaluating(segmenter):
    evaluated = medseg_jax.evaluate(segmenter, SCANS)
    predictions = list(segmenter.predict_each(IMAGES))
    overlaps = [2 * (p & m).sum() / (p.sum() + m.sum()) for p, m in zip(predictions, MASKS, strict=True)]
    assert evaluated["n"] == 11 and evaluated["dice_mean"] == pytest.approx(np.mean(overlaps))
    assert 0.7 < min(overlaps) < max(overlaps) < 1
    assert [row["dice"] for row in evaluated.per_image] == pytest.approx(overlaps)
    for given, masks in (
        (segmenter.predict_each(iter(TEST)), SCANS),
        (segmenter.predict_each(Wrapping(SCANS)), Wrapping(SCANS)),
        (in_one_buffer(predictions), MASKS),
        (np.stack(predictions), np.stack(MASKS) * np.uint8(255)),
        ([segmenter.probabilities(image) for image in IMAGES], [Image.fromarray(mask) for mask in MASKS]),
    ):
        scored = medseg_jax.score(given, masks)
        assert "intervals" in scored and shared_part(scored, evaluated) == shared_part(evaluated, scored)


def test_faint_probabilities_are_cut_at_a_half_and_logits_are_refused():
    assert medseg_jax.score(0.4 * MASKS[0], MASKS[0])["dice_mean"] == 0
    with pytest.raises(UserError, match="prediction 0 holds neither"):
        medseg_jax.score([MASKS[0] - 0.5], MASKS[:1])


def test_nothing_is_written_unless_asked(segmenter, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path))
    before = set(run.parent.rglob("*"))
    evaluated, scored = medseg_jax.evaluate(segmenter, SCANS), medseg_jax.score(MASKS, MASKS)
    assert set(run.parent.rglob("*")) == before and not list(tmp_path.iterdir())
    medseg_jax.evaluate(run, SCANS, out="a")
    medseg_jax.score(MASKS, TEST, out="b", split="test")
    assert json.loads((tmp_path / "a/metrics.json").read_text()) == evaluated
    assert shared_part(json.loads((tmp_path / "b/metrics.json").read_text()), scored) == shared_part(
        scored, scored
    )
    assert all((tmp_path / name / "report.html").exists() for name in "ab")


def test_arrays_paths_and_a_table_train_alike(segmenter, run, tmp_path):
    files = []
    for index, scan in enumerate(SCANS):
        files.append(scan | {name: tmp_path / f"{name}{index}.png" for name in ("image", "mask")})
        for name in ("image", "mask"):
            Image.fromarray(scan[name]).save(files[-1][name])
    rows = ["image,mask,text,split", *(",".join(map(str, scan.values())) for scan in files)]
    (tmp_path / "scans.csv").write_text("\n".join(rows))
    mixed = [
        types.SimpleNamespace(**file | {"mask": scan["mask"]})
        for file, scan in zip(files, SCANS, strict=True)
    ]
    for name, data in {"paths": files, "table": tmp_path / "scans.csv", "mixed": iter(mixed)}.items():
        train(tmp_path / name, data=data)
        assert losses(tmp_path / name) == losses(run)


def test_a_drawn_validation_split_keeps_each_patient_together(tmp_path):
    scans = [
        scan | {"patient": index // 4, "name": f"{index // 4}-{index}"}
        for index, scan in enumerate(discs(24))
    ]
    segmenter = train(tmp_path, {"train.epochs": 1}, data=scans)
    names = [row["name"] for row in medseg_jax.evaluate(segmenter, scans).per_image]
    assert len(names) == 4 and len({name.split("-")[0] for name in names}) == 1


def test_callbacks_get_every_line_in_order_and_in_the_callers_thread(segmenter, run, tmp_path):
    calls = []

    def note(line):
        calls.append((line, threading.current_thread()))
        return line  # As a logger may.

    train(tmp_path, on_step=note, on_validation=note)
    written = lines(tmp_path / "history.jsonl") + lines(tmp_path / "validation.jsonl")
    assert calls == [
        (line, threading.current_thread()) for line in sorted(written, key=lambda line: line["step"])
    ]
    assert losses(tmp_path) == losses(run)


def test_a_callback_ends_a_run_for_good(tmp_path, capsys):
    train(tmp_path, on_validation=lambda line: np.bool_(line["epoch"] == 2))
    train(tmp_path)
    assert len(losses(tmp_path)) == 4 and "has finished" in capsys.readouterr().err


def test_a_signal_is_no_error_that_a_sweep_would_swallow(tmp_path):
    with pytest.raises(SystemExit) as ending:
        train(tmp_path, on_validation=lambda _: signal.raise_signal(signal.SIGTERM))
    assert ending.value.code == 143


def test_each_image_gets_its_own_prompts(trained_run, phantoms):
    segmenter, paths = medseg_jax.load(trained_run), sorted(phantoms.glob("images/test*"))
    texts = ["the dark lesion", ["the ring", "the bright lesion"], *["the bright lesion"] * 9]
    for mask, path, text in zip(segmenter.predict_each(paths, texts), paths, texts, strict=True):
        logits = segmenter.logits(path, text)
        assert mask.shape == logits.shape and (mask == (logits > 0))[np.abs(logits) > 1e-4].all()
    assert len(list(segmenter.predict_each(phantoms / "images", "the ring"))) == 79


MISTAKES = {
    "Did you mean train.epochs": lambda _, out: train(out, {"train.epoch": 1}),
    "Did you mean dice": lambda _, out: train(out, {"loss.dise": 1}),
    "has no mask": lambda _, out: train(out, data=[{"image": IMAGES[0]}]),
    "is empty": lambda _, out: train(out, data=[]),
    "sequence, such as a list": lambda _, out: train(out, data={"image": IMAGES, "mask": MASKS}),
    "the split is 'later'": lambda _, out: train(out, data=discs(2, split="later")),
    "must be a string": lambda _, out: train(out, data=discs(2, text=3)),
    "record 0 is 48 × 40": lambda _, out: train(out, data=[TEST[0] | {"mask": MASKS[0].T}]),
    "several labels": lambda _, out: train(out, data=[TEST[0] | {"mask": MASKS[0] + MASKS[1] * 2}]),
    "has no prompt": lambda _, out: train(out, recipe="l3seg-tiny", data=discs(2, text=None)),
    "does not exist": lambda _, out: train(out, data=out / "nowhere"),
    "holds another run": lambda model, _: train(model.folder.parent, {"seed": 1}),
    "Not a directory": lambda model, _: train(model.folder / "model.json/run"),
    "holds no trained model": lambda _, out: medseg_jax.evaluate(out, SCANS),
    "Did you mean test": lambda model, _: medseg_jax.evaluate(model, SCANS, split="tset"),
    "has no val images": lambda model, _: medseg_jax.evaluate(model, TEST, split="val"),
    "would show nothing": lambda model, _: medseg_jax.evaluate(model, SCANS, controls=True),
    "fixed by training": lambda model, _: medseg_jax.load(model.folder, {"loss.focal": 1}),
    "2 predictions for 11": lambda *_: medseg_jax.score(MASKS[:2], MASKS),
    "a channel for each class": lambda *_: medseg_jax.score(np.eye(3)[0 * MASKS[0]], MASKS[0]),
    "A path is needed": lambda *_: train(None),
    "must take the schedule": lambda _, out: train(out, optimizer=lambda: None),
    "has no order": lambda _, out: medseg_jax.score(MASKS, out),
    "cannot be -1": lambda *_: medseg_jax.score(MASKS, MASKS, tolerance=-1),
    "11 images and 2 texts": lambda model, _: model.predict_each(IMAGES, ["a", "b"]),
    "a single image": lambda model, _: model.predict_each(IMAGES[0]),
    "is not a file": lambda model, out: list(model.predict_each([out / "none.png"])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_a_user_error_that_names_no_flag(segmenter, tmp_path, message):
    with pytest.raises(UserError, match=message) as error:
        MISTAKES[message](segmenter, tmp_path)
    assert not re.search(r"(^|\s)--\w", str(error.value))


def test_scoring_masks_needs_no_jax():
    program = (
        "import sys, medseg_jax; medseg_jax.score([[[1, 0]]], [[[1, 1]]]); sys.exit('jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "name", sorted(set(medseg_jax.__all__) - {"UserError", "Output", "Role", "Batch", "Scores"})
)
def test_each_public_function_has_an_example(name):
    assert "Example:" in getattr(medseg_jax, name).__doc__
