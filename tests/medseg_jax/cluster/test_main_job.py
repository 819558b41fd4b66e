"""The job that this project exists for, on real images with pretrained encoders. `-s` shows its figures."""

import json
import re
import time

import numpy as np
import pytest
from etils import epath
from huggingface_hub.constants import HF_HUB_CACHE

from tests.medseg_jax.cluster.manual import Site, mpirun_commands, new_bucket_folder, slurm_script
from tests.medseg_jax.runs import losses
from tests.support import shared

pytestmark = [pytest.mark.cluster, pytest.mark.lengthy]

_ONE_EPOCH = "--set train.epochs=1 --set train.batch_size=8"
_RECIPES = {
    "rehearsal": f"l3seg-tiny {_ONE_EPOCH}",
    "pretrained": f"l3seg-busi {_ONE_EPOCH} --set model.vision=microsoft/swin-tiny-patch4-window7-224 "
    "--set model.text=distilbert/distilbert-base-uncased",
}
# Marking every pixel as a lesion scores about 0.14.
_LEAST_DICE = {"rehearsal": 0.2, "pretrained": 0.5}
_STEPS, _PREEMPTED_AT, _PATIENCE_SECONDS = 78, 30, 3600


@pytest.fixture(scope="module", params=_RECIPES)
def size(request):
    return request.param


@pytest.fixture(scope="module")
def site(tmp_path_factory, size):
    with Site(tmp_path_factory.mktemp(size), shared("data/busi"), _PATIENCE_SECONDS) as site:
        yield site


@pytest.fixture(scope="module")
def slurm_run(site, size):
    started = time.monotonic()
    script = slurm_script(_RECIPES[size], site.folder)
    job = site.submit(script, PAUSE_AT=str(_PREEMPTED_AT), HF_HUB_CACHE=HF_HUB_CACHE)
    site.wait_until(site.paused, job)
    site.preempt()
    assert site.ending(job) == ("COMPLETED", 1), site.output(job)
    print(site.output(job), f"Slurm took {time.monotonic() - started:.0f} s.")
    assert re.search(r"Stopped and saved at step (\d+)\..*Resuming after step \1\.", site.output(job), re.S)
    return site.folder / "runs/mine"


def test_a_preempted_slurm_job_finishes_and_is_scored(site, slurm_run, size):
    assert len(losses(slurm_run)) == _STEPS
    print(site.run(f"medseg eval {slurm_run} --data scans --out scores", HF_HUB_CACHE=HF_HUB_CACHE))
    metrics = json.loads((site.folder / "scores/metrics.json").read_text())
    assert metrics["n"] == 78 and metrics["dice_pooled"] > _LEAST_DICE[size]


def test_mpirun_in_a_bucket_gives_the_same_losses(site, slurm_run, size):
    started, scratch = time.monotonic(), epath.Path(new_bucket_folder())
    print(site.run(mpirun_commands(_RECIPES[size], scratch), HF_HUB_CACHE=HF_HUB_CACHE))
    difference = np.abs(np.subtract(losses(scratch / "runs/mine"), losses(slurm_run))).max()
    print(f"mpirun took {time.monotonic() - started:.0f} s. The losses differ by at most {difference:.1e}.")
    assert difference <= 1e-3 and list(scratch.glob("medseg-cache/entries/data-*"))
