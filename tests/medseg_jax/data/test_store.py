import collections
import dataclasses
import functools
import os
import time
import tracemalloc

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from medseg_jax import Batch, UserError
from medseg_jax.data import store
from medseg_jax.data.augmentation import zoom
from medseg_jax.data.batch import stack
from medseg_jax.data.case import Case
from medseg_jax.data.loader import plan_batches, read_batches
from medseg_jax.data.overlap import Overlap
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.data.splits import split_for_training
from medseg_jax.models.vilmedsam.letterbox import Letterbox
from medseg_jax.storage import cache


@pytest.fixture
def cases(tmp_path):
    """Image i is filled with i. Its truth is the union of a row and a column."""
    root, row, column = epath.Path(tmp_path), *(axis == 2 for axis in np.mgrid[:9, :13])
    Image.fromarray(row).save(root / "row.png")
    Image.fromarray(column).save(root / "column.png")
    for index in range(10):
        Image.new("L", (13, 9), index).save(root / f"{index}.png")
    masks = (root / "row.png", root / "column.png")
    return [Case(str(i), root / f"{i}.png", masks, (f"{i}a", f"{i}b")) for i in range(10)]


def test_the_store_keeps_order_and_the_truth_at_its_own_size(cases):
    for index, example in enumerate(store.prepare(cases, Stretch(8))):
        arrays, truth = example.read()
        assert arrays["image"].shape == (8, 8, 3) and (arrays["image"] == index).all()
        assert set(np.unique(arrays["mask"])) == {0, 1}
        assert truth.unpack().shape == (9, 13) and truth.unpack().sum() == 9 + 13 - 1


@pytest.mark.parametrize(
    "preprocessing", [Stretch(8), Letterbox(512, 16, False)], ids=["plain", "compressed"]
)
@pytest.mark.parametrize("kept_bytes", [0, 2**29])
def test_the_store_reads_what_tfds_would(cases, preprocessing, kept_bytes, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "_LARGEST_KEPT_BYTES", kept_bytes)
    example = store.prepare(cases[:2], preprocessing)[1]
    (file,) = tmp_path.glob("cache/**/*array_record*")
    record = tfds.builder_from_directory(file.parent).as_data_source("cases")[1]
    arrays, truth = example.store[1]
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), arrays, record["arrays"])
    assert (truth.bits, truth.height, truth.width) == (record["truth"], *record["shape"])
    assert (example.read()[0]["image"] is arrays["image"]) == bool(kept_bytes)
    assert file.stat().st_size < 2**20


def test_stacking_gives_what_numpy_would():
    images = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    items = [{"view": x[:, ::-1].T, "mask": x[..., 0] > 99, "scalar": np.array(x.mean())} for x in images]
    for name, array in stack(items).items():
        np.testing.assert_array_equal(array, np.stack([item[name] for item in items]), strict=True)


def test_only_new_content_or_preprocessing_is_prepared_again(cases, monkeypatch):
    store.prepare(cases, Stretch(8))
    read, reads = Image.open, []
    monkeypatch.setattr(Image, "open", lambda *a, **options: reads.append(1) or read(*a, **options))
    store.prepare([dataclasses.replace(case, prompts=("new",)) for case in cases], Stretch(8))
    assert not reads
    assert store.prepare(cases, Stretch(6))[0].read()[0]["image"].shape == (6, 6, 3) and reads
    Image.new("L", (13, 9), 200).save(cases[0].image)
    assert (store.prepare(cases, Stretch(8))[0].read()[0]["image"] == 200).all()


def test_preparation_holds_only_a_few_images_in_memory(cases):
    tracemalloc.start()
    examples = store.prepare(cases * 40, Stretch(160))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.25 * len(examples) * 160 * 160 * 4


def test_a_mask_of_another_size_is_refused(cases):
    Image.new("L", (9, 13)).save(cases[3].image)
    with pytest.raises(UserError, match=r"row\.png is 13 × 9 pixels, but its image .*3\.png is 9 × 13"):
        store.prepare(cases, Stretch(8))


def test_batches_cover_every_image_and_resume_anywhere(cases):
    examples = store.prepare(cases, Stretch(8))
    batches = list(read_batches(plan_batches(examples, 4, 0, 15)))
    pairs = [
        (int(i), p)
        for rows in batches
        for i, p in zip(rows.arrays["image"][:, 0, 0, 0], rows.prompts, strict=True)
    ]
    passes = [[index for index, _ in pairs[start : start + 10]] for start in range(0, 60, 10)]
    assert all(sorted(order) == list(range(10)) for order in passes) and passes[0] != passes[1]
    assert all(prompt[0] == str(index) for index, prompt in pairs) and {p[1] for _, p in pairs} == {"a", "b"}
    assert [rows.prompts for rows in read_batches(plan_batches(examples, 4, 0, 15)[7:])] == [
        rows.prompts for rows in batches[7:]
    ]


@given(st.lists(st.tuples(st.integers(0, 20), st.booleans()), min_size=1, max_size=60), st.integers(0, 99))
def test_the_validation_share_never_splits_a_patient_or_an_image(rows, seed):
    examples = [
        store.Example(
            Case("", None, (), patient=f"p{image // 3}" if known else None), f"i{image}", "", [], row
        )
        for row, (image, known) in enumerate(rows)
    ]
    splits = split_for_training(examples, 0.1, seed)
    assert splits["train"] and len(splits["train"]) + len(splits["val"]) == len(examples)
    sides = collections.defaultdict(set)
    for name, part in splits.items():
        for example in part:
            sides[example.image_digest].add(name)
            sides[example.case.patient or example.image_digest].add(name)
    assert all(len(names) == 1 for names in sides.values())
    seen = {name: {example.image_digest for example in part} for name, part in splits.items()}
    overlap = Overlap(examples, seen)
    assert all(overlap.split_of(example.row) == name for name, part in splits.items() for example in part)
    # A model that goes on from this one is validated on nothing that this one trained on.
    assert (
        not {e.image_digest for e in split_for_training(examples, 0.1, seed + 1, seen)["val"]} & seen["train"]
    )


def test_other_images_of_a_trained_patient_are_never_test_and_a_huge_patient_is_never_val():
    patients = ["unknown"] * 80 + [f"p{index}" for index in range(20)]
    examples = [
        store.Example(Case("", None, (), patient=p), str(i), "", [], i) for i, p in enumerate(patients)
    ]
    overlap = Overlap(examples, {"train": {"0"}, "val": set()})
    assert list(map(overlap.split_of, range(100))) == ["train"] * 80 + ["test"] * 20
    assert {len(split_for_training(examples, 0.1, seed)["val"]) for seed in range(8)} == {10}


def test_the_validation_share_is_a_seeded_tenth_of_train_and_never_test():
    examples = [
        store.Example(Case("", None, (), split="test" if i < 20 else "train"), str(i), "", [], i)
        for i in range(120)
    ]
    first, second = (split_for_training(examples, 0.1, seed) for seed in (0, 1))
    assert [len(first[name]) for name in ("train", "val", "test")] == [90, 10, 20]
    assert first["val"] != second["val"] and first["test"] == second["test"]


def test_zoom_moves_image_and_mask_together_and_leaves_the_rest_exact():
    masks = np.zeros((64, 40, 40), np.uint8)
    masks[:, 8:28, 12:32] = 1
    images = np.repeat(masks[..., None], 3, -1) * 200
    batch = zoom(jax.random.key(0), Batch(images, masks), 0.5, (1.1, 1.2))
    zoomed, zoomed_masks = batch.image, batch.mask
    changed = (zoomed != images).any((1, 2, 3))
    assert 20 < changed.sum() < 44
    assert np.mean((zoomed[..., 0] > 100) != zoomed_masks) < 1e-4
    areas = zoomed_masks[changed].sum((1, 2)) / 400
    assert areas.min() > 1.1 and areas.max() < 1.6


def test_the_cache_drops_its_least_recently_used_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path))
    monkeypatch.setenv("MEDSEG_CACHE_GB", "2.5e-6")
    for days, key in enumerate(["new", "middle", "old"], start=1):
        (cache.claim(key) / "data").write_bytes(bytes(1000))
        os.utime(tmp_path / "entries" / key / "last_used", (time.time() - days * 86400,) * 2)
    cache.trim()
    assert sorted(os.listdir(tmp_path / "entries")) == ["middle", "new"]
