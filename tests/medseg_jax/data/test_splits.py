"""What a drawn validation split keeps together, and what a model knows again."""

import dataclasses
import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from medseg_jax.config.settings import DataSettings
from medseg_jax.data.checks.duplicates import find_duplicates, signature_of
from medseg_jax.data.known_patients import has_forgotten_patients, met_patients, with_patients, write_patients
from medseg_jax.data.memory import add_seen
from medseg_jax.data.overlap import Overlap
from medseg_jax.data.patients import Patient
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.data.pseudonyms import pseudonyms_of
from medseg_jax.data.records import read_records
from medseg_jax.data.sketches import sketches_of
from medseg_jax.data.splits import split_for_training, split_together
from medseg_jax.data.store import prepare
from medseg_jax.evaluation.scoring import control_prompts

TARGET, EMPTY = np.ones((64, 64), bool), np.zeros((64, 64), bool)
SKETCH = 0x93C7B3E5CED27DEE1CF619C18DC0E11E5F3A827FDA8061B9985B6B0B5C8C0214


def scan(seed, width=64):
    noise = np.random.default_rng(seed).normal(size=(64, width))
    return (128 + 120 * ndimage.gaussian_filter(noise, 1)).clip(0, 255).astype(np.uint8)


def examples_of(images, **columns):
    fields = [{key: values[i] for key, values in columns.items()} for i in range(len(images))]
    records = [{"image": image, "mask": TARGET} | own for image, own in zip(images, fields, strict=True)]
    return prepare(read_records(records, DataSettings()), Stretch(8))


def rows(splits, name="val"):
    return {example.row for example in splits[name]}


def video(frames):
    """Each frame nearly equals the next two."""
    return [scan(999, 64 + 3 * frames)[:, 3 * i : 3 * i + 64] for i in range(frames)]


def test_copies_and_near_duplicates_stay_on_one_side():
    scans = [scan(i) for i in range(20)]
    images = [*scans, *(np.dstack([s] * 3) for s in scans[:10]), *(np.roll(s, 3, 1) // 2 for s in scans[5:])]
    examples, signatures = (
        examples_of(images),
        dict(enumerate(map(signature_of, map(Image.fromarray, images)))),
    )
    origins = np.r_[:20, :10, 5:20]
    for seed in range(4):
        train, val = (
            sorted(rows(split_for_training(examples, 0.2, seed), name)) for name in ("train", "val")
        )
        assert 9 <= len(val) <= 11 and not set(origins[train]) & set(origins[val])
        assert not find_duplicates(signatures, [train, val])


def test_a_chain_stays_whole_unless_it_leaves_no_validation():
    examples = examples_of(video(20) + [scan(i) for i in range(20)])
    for seed in range(3):
        assert len(val := rows(split_for_training(examples, 0.1, seed))) == 4 and min(val) >= 20
        assert 2 <= len(rows(split_for_training(examples[:20], 0.2, seed))) <= 10


@pytest.mark.parametrize("shared", [np.zeros((64, 64), np.uint8), scan(99)], ids=["blank", "placeholder"])
def test_a_slice_that_all_patients_share_does_not_join_them(shared):
    images = [image for i in range(10) for image in (scan(i), shared)]
    examples = examples_of(images, mask=[TARGET, EMPTY] * 10, patient=[i // 2 for i in range(20)])
    val = split_for_training(examples, 0.2, 0)["val"]
    assert len(val) == 4 and len({example.case.patient for example in val}) == 2


def test_a_patient_stays_on_one_side_across_data_sets():
    first = examples_of([scan(i) for i in range(10)], patient=[f"{i:03}" for i in range(10)])
    second = examples_of([scan(i) for i in range(10, 25)], patient=range(15))
    for seed in range(4):
        a, b = map(rows, split_together([first, second], 0.2, seed))
        assert len(a) >= 2 and a == b & set(range(10))
    given = examples_of([scan(i) for i in range(30, 43)], patient=range(13), split=["train"] * 12 + ["val"])
    a, b = map(rows, split_together([given, second], 0.1, 0))
    assert a == {12} and b in ({12, 13}, {12, 14})


def test_validation_gets_a_target_and_leaves_one():
    images = [scan(i) for i in range(20)]
    examples = examples_of(images, mask=[TARGET] * 2 + [EMPTY] * 18)
    assert all(len(rows(split_for_training(examples, 0.1, seed)) & {0, 1}) == 1 for seed in range(8))
    assert not split_for_training(examples[1:], 0.1, 0)["val"]


def test_a_model_knows_images_that_were_saved_again():
    def again(image):
        Image.fromarray(image).resize((96, 96)).save(file := io.BytesIO(), "JPEG", quality=70)
        return np.asarray(Image.open(file))

    originals = examples_of([scan(i) for i in range(8)])
    seen = add_seen({}, {"train": originals[:6], "val": originals[6:]})
    overlap = Overlap(
        examples_of([again(scan(i)) for i in range(12)], mask=[np.ones((96, 96), bool)] * 12), seen
    )
    assert list(map(overlap.split_of, range(12))) == ["train"] * 6 + ["val"] * 2 + ["test"] * 4
    assert overlap.counts(range(12)) == {
        "trained_on": 6,
        "overlap": {"copies": 6, "near_duplicates": 0, "patients": 0},
        "validated_on": 2,
    }


def test_a_run_tells_dicom_patients_only_to_its_user(tmp_path, monkeypatch):
    (example,), patient = examples_of([scan(0)]), Patient("the patient of a.dcm", "123")
    splits = {"train": [dataclasses.replace(example, case=example.case.but(patient=patient))], "val": []}
    write_patients(tmp_path, {}, splits)
    for met in ({"123"}, set()):
        seen = with_patients({}, tmp_path / "model")
        assert met_patients(["122", "123"], seen, "train") == met and has_forgotten_patients(seen) != bool(
            met
        )
        monkeypatch.setattr("platformdirs.user_state_dir", lambda _: tmp_path / "another user")


def test_a_run_knows_a_dicom_patient_under_their_pseudonym(tmp_path):
    (example,), patient = examples_of([scan(0)]), Patient("the patient of a.dcm", "123")
    (name,) = pseudonyms_of([patient, Patient("124"), None]).values()
    for trained, scored in ((patient, Patient(name)), (Patient(name), patient)):
        met = dataclasses.replace(example, case=example.case.but(patient=trained))
        write_patients(tmp_path, {}, {"train": [met], "val": []})
        assert met_patients([scored.identity], with_patients({}, tmp_path / "model"), "train")


def test_stored_sketches_keep_their_meaning():
    (sketch,) = sketches_of([scan(0)])
    assert (int(sketch, 16) ^ SKETCH).bit_count() < 3


def test_shuffling_never_leaves_an_image_its_prompt():
    texts = ["liver"] * 7 + [["kidney", "Liver"], "spleen", "kidney"]
    examples = examples_of([scan(0)] * 10, text=texts)
    for seed in range(4):
        shuffled = control_prompts(examples, seed)["shuffled"]
        assert (
            "liver" not in shuffled[:7] and shuffled[7] == "spleen" != shuffled[8] and shuffled[9] != "kidney"
        )
    assert control_prompts(examples[:7], 0).keys() == {"empty"}
