"""Data, caches and runs in an emulated bucket without folders."""

import json
import os
import re
import shutil
import urllib.request
from pathlib import Path

import pytest
from etils import epath

import medseg_jax
from medseg_jax.storage import cache
from medseg_jax.storage.files import write_atomically
from tests.medseg_jax.cluster.manual import example, new_bucket_folder
from tests.medseg_jax.cluster.test_faults import largest_file
from tests.medseg_jax.conftest import QUICK
from tests.medseg_jax.runs import assert_same_run, losses

pytestmark = pytest.mark.cluster

# Two workers that share nothing but the bucket. They are numbered by hand, where a slice has its metadata.
_GCLOUD = """#!/bin/bash
export JAX_COORDINATOR_ADDRESS=127.0.0.1:9322 JAX_NUM_PROCESSES=2
command="${!#}"
worker() { JAX_PROCESS_ID=$1 XDG_CACHE_HOME=$PWD/worker$1 bash -c "${command#--command=}"; }
worker 0 & worker 1 && wait $!
"""


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    return epath.Path(new_bucket_folder())


def upload(folder, target):
    for path in filter(Path.is_file, folder.rglob("*")):
        write_atomically(target / path.relative_to(folder), path.read_bytes())
    return target


def write_from_elsewhere(path, text):
    """As another host would, unknown to this process's client."""
    name = str(path).removeprefix("gs://bucket/")
    address = (
        f"{os.environ['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/bucket/o?uploadType=media&name={name}"
    )
    urllib.request.urlopen(address, text.encode()).close()


def requests_naming(folder):
    return re.findall(f".*{folder.name}.*", Path(os.environ["MEDSEG_BUCKET_LOG"]).read_text())


def test_a_file_is_written_in_one_request(bucket):
    log = Path(os.environ["MEDSEG_BUCKET_LOG"])
    write_atomically(bucket / "new/note.txt", "old")
    before = len(log.read_text())
    write_atomically(bucket / "new/note.txt", "newer", durable=True)
    assert len(log.read_text()[before:].splitlines()) == 1
    assert [path.read_text() for path in (bucket / "new").iterdir()] == ["newer"]


def test_data_prepared_in_a_bucket_and_cached_there_trains_as_its_source(
    medseg, train_command, phantoms, trained_run, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("MEDSEG_CACHE", str(bucket / "cache"))
    prepare = ["data", "prepare", phantoms, "--out", bucket / "tfds"]
    medseg(*prepare)
    assert "exists" in medseg(*prepare, fails=True)

    command = [bucket / "tfds/phantoms" if word == str(phantoms) else word for word in train_command]
    medseg(*command, "--out", tmp_path / "run")
    assert losses(tmp_path / "run") == losses(trained_run)
    assert list(bucket.glob("cache/entries/data-*/prepared_cases/*/*.array_record*"))


def test_an_upload_that_is_cut_short_is_no_data_set(medseg, phantoms, bucket, monkeypatch):
    client = epath.backend.fsspec_backend.fs(bucket)
    put_file = client.put_file

    def fail_at_the_index(source, target):
        if target.endswith("medseg.json"):
            raise OSError("The connection was lost")
        put_file(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(client, "put_file", fail_at_the_index)
        assert "was lost" in medseg("data", "prepare", phantoms, "--out", bucket, fails=True)
    assert not (bucket / "phantoms/1.0.0/dataset_info.json").exists()
    assert "79 images" in medseg("data", "prepare", phantoms, "--out", bucket)


def test_results_in_a_bucket_are_replaced_by_their_own_job_alone(medseg, tiny_run, phantoms, bucket):
    predict = ["predict", tiny_run, phantoms / "images/test_000.png", "--out", bucket / "masks", "--text"]
    score = ["score", phantoms / "masks", phantoms, "--out", bucket / "scores"]
    for _ in range(2):
        medseg(*predict, "lung", "heart")
        medseg(*score)
    assert "other prompts" in medseg(*predict, "lung", fails=True)
    write_atomically(bucket / "scores/per_image.csv", "edited")
    assert "has been changed" in medseg(*score, fails=True)


def test_a_bucket_that_is_missing_or_private_is_one_error(medseg, phantoms):
    prepare = ["data", "prepare", phantoms, "--out"]
    assert "bucket of gs://mistyped/phantoms" in medseg(*prepare, "gs://mistyped", fails=True)
    assert re.search("Anonymous caller.*gcloud auth", medseg(*prepare, "gs://private/tfds", fails=True))


def test_a_host_downloads_a_folder_once_and_again_when_it_changes(bucket):
    write_atomically(bucket / "records", "old")
    copy = cache.local_copy(bucket)
    before = [line for line in requests_naming(bucket) if "alt=media" in line]
    assert before and (cache.local_copy(bucket) / "records").read_text() == "old"
    assert [line for line in requests_naming(bucket) if "alt=media" in line] == before

    write_from_elsewhere(bucket / "records", "newer")
    assert (cache.local_copy(bucket) / "records").read_text() == "newer"
    assert (copy / "records").read_text() == "old"


def test_a_cache_in_a_bucket_keeps_to_its_limit(bucket, monkeypatch):
    monkeypatch.setenv("MEDSEG_CACHE", str(bucket))
    monkeypatch.setattr(cache, "_GRACE_SECONDS", -1)
    for key in "ab":
        write_atomically(cache.claim(key) / "deep/array", bytes(1000))
    monkeypatch.setenv("MEDSEG_CACHE_GB", "1.5e-6")
    cache.trim()
    assert len(list(bucket.glob("entries/*/deep/array"))) == 1


def test_a_damaged_checkpoint_is_set_aside(medseg, train_command, trained_run, bucket, tmp_path):
    local = shutil.copytree(trained_run, tmp_path / "run")
    rotten = largest_file(local / "checkpoints/24")
    rotten.write_bytes(b"rot")
    run = upload(local, bucket)

    medseg(*train_command, "--out", run)
    (aside,) = (run / "damaged-checkpoints").iterdir()
    assert (aside / rotten.relative_to(local / "checkpoints/24")).read_bytes() == b"rot"
    assert_same_run(run, trained_run)


def test_the_earlier_of_two_jobs_yields(phantoms, bucket):
    def take_over(_):
        list(bucket.iterdir())  # The client may remember this listing.
        write_from_elsewhere(bucket / ".owner", "a later job")

    # The first validation comes just before the first save.
    with pytest.raises(medseg_jax.UserError, match="Another job has taken over"):
        medseg_jax.train("l3seg-tiny", phantoms, bucket, QUICK, on_validation=take_over)
    assert not (bucket / "model").exists()


@pytest.mark.lengthy
def test_the_command_for_a_tpu_slice(site, phantoms, bucket):
    upload(phantoms, bucket / "scans")
    site.add_program("gcloud", _GCLOUD)
    changes = {"gs://BUCKET": bucket, "medseg-jax/.venv": ".venv"}
    command = example(
        "TPUs and buckets", changes | {"train vilmedsam": "train vilmedsam-tiny --set train.epochs=2"}
    )
    site.run(command)

    assert len(losses(bucket / "runs/mine")) == 4 and (bucket / "runs/mine/report.html").exists()
    assert json.loads((bucket / "runs/mine/run.json").read_text())["starts"][0]["processes"] == 2
    assert list(bucket.glob("compiled/jit_step-*")) and list(bucket.glob("cache/entries/*/*.npy"))
