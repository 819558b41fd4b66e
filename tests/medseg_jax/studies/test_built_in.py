"""Every built-in study, really trained. They share one folder, and so their runs and compiled steps."""

import csv
import gc
import json

import numpy as np
import pytest
from etils import epath
from PIL import Image

from medseg_jax.data.phantoms import KINDS, draw_phantom, write_phantoms
from medseg_jax.inference.segmenter import Segmenter
from medseg_jax.studies.definition import built_in_studies, load_study

pytestmark = pytest.mark.lengthy
STEPS = ("--set=seeds=0", "--set=train.max_steps=2", "--set=train.batch_size=2")


def read(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_qata(root):
    """Phantoms under QaTa-COV19's names, whose prompts have a Part A."""
    rng = np.random.default_rng(0)
    (root / "prompt").mkdir(parents=True)
    for split, numbers in (("Train", range(14)), ("Test", range(14, 16))):
        lines = ["Image,Description"]
        for number in numbers:
            scan, masks = draw_phantom(rng)
            kind = rng.choice(list(KINDS))
            for name, pixels in (("Images/", scan), ("Ground-truths/mask_", masks[kind])):
                path = root / f"{split} Set/{name}covid_{number}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)
            lines.append(f'mask_covid_{number}.png,"lesion, one, {kind}"')
        (root / f"prompt/{split.lower()}.csv").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("studies")
    write_qata(root / "xray")
    write_phantoms(epath.Path(root / "skin"), {"train": 12, "val": 2, "test": 2}, seed=1)
    (root / "long.csv").write_text(
        "image,text\ntest_000,a round and rather dark spot\ntest_001,an oval lesion"
    )
    return root


def live_segmenters():
    gc.collect()
    return sum(type(each) is Segmenter for each in gc.get_objects())


@pytest.mark.parametrize("name", built_in_studies())
def test_a_built_in_study_runs_to_its_table(name, root, medseg):
    study, out, family = load_study(name), root / "out", name.partition("-")[0]
    command = ["study", name, "--out", out, f"--set=recipe={family}-tiny", *STEPS, "--data", root / "xray"]
    if family == "vilmedsam":
        command += [f"isic={root}/skin", "--only", "isic", "--set=data.text=skin melanoma"]
    if name == "vilmedsam-prompts":
        command += ["--prompts", root / "long.csv"]
    before = live_segmenters()
    assert "not a reproduction" in medseg(*command)
    assert live_segmenters() <= before

    dataset, folders = "qata-cov19" if family == "l3seg" else "isic", []
    lines = zip(study.rows, read(out / f"{name}.csv"), read(out / f"{name}-seeds.csv"), strict=True)
    for row, line, seed in lines:
        folders.append(folder := out / seed["folder"])
        metrics = json.loads((folder / "metrics.json").read_text("utf-8"))
        assert (line["dataset"], line["row"], metrics["n"], metrics["trained_on"]) == (
            dataset,
            row.name,
            2,
            0,
        )
        assert float(line["dice_mean"]) == pytest.approx(100 * metrics["dice_mean"])
        assert line["paper_dice"] == (str(row.paper[dataset].dice) if row.paper else "")
        assert all(float(line[cost]) > 0 for cost in study.costs)

        images = [each for each in read(folder.parents[1] / "splits.csv") if each["split"] == "train"]
        assert len(images) == (10 if row.adapt else round(12 * row.share))
        assert {"/skin/" in each["image"] for each in images} == {bool(row.adapt)}
        if row.long_prompts:
            assert read(folder / "per_image.csv")[1]["prompt"] == "an oval lesion"
            assert folder.parents[1] == folders[0].parents[1]
    assert len(set(folders)) == len(study.rows)

    if name in ("l3seg-table1", "vilmedsam-fewshot"):
        written = {path: path.stat().st_mtime_ns for path in (out / "runs").rglob("*")}
        medseg(*command)
        assert written == {path: path.stat().st_mtime_ns for path in (out / "runs").rglob("*")}
