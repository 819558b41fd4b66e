import contextlib
import io
import json
import shutil
import struct

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from etils import epath
from PIL import Image

from medseg_jax import UserError, cli
from medseg_jax.config.recipes import with_folders
from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data import store
from medseg_jax.data.folders import list_data, with_words
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.phantoms import draw_phantom
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.data.tfds.builders import OfflineBuilder
from medseg_jax.models.registry import load_recipe
from medseg_jax.models.vilmedsam.letterbox import Letterbox
from tests.medseg_jax.data.scans import SECRET, noise, write_dicom, write_png, write_volume
from tests.support import shared


def check(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as ending:
        cli.run(["data", "check", "--json", *map(str, arguments)])
    result = json.loads(out.getvalue())
    assert bool(ending.value.code) == bool(result["problems"])
    return result


def read(path, **settings):
    return read_cases(Folder(path=str(path)), DataSettings(**settings))


def contents(cases, view):
    """All that training and evaluation see of them."""
    return [
        (
            (e.case.name, e.case.prompts, e.case.split, str(e.case.patient), e.case.slice, e.case.window),
            (e.image_digest, e.truth_digest, e.read()[1], e.picture().tobytes()),
            {name: array.tobytes() for name, array in e.read()[0].items()},
        )
        for e in store.prepare(cases, view)
    ]


def test_check_lists_every_problem_at_once(tmp_path):
    root, rng = tmp_path / "data", np.random.default_rng(0)
    scans = {name: draw_phantom(rng)[0] for name in "abcdefghij"}
    scans["copy"] = scans["a"]
    for name, scan in scans.items():
        write_png(root / f"images/{name}.png", scan)
        write_png(root / f"masks/{name}.png", scan > (255 if name == "a" else 180))
    Image.fromarray(scans["b"][2:, 1:] // 2).resize((100, 90)).save(root / "images/near.jpg", quality=70)
    write_png(root / "masks/near.png", noise(0, 90, 100) > 99)
    (root / "images/c.png").write_text("broken")
    (root / "masks/c.png").write_text("broken")
    write_png(root / "masks/d.png", noise(0, 9, 9) > 99)
    (root / "masks/e.png").unlink()
    for name in "gh":
        (root / f"images/{name}.png").unlink()
        write_dicom(root / f"images/{name}.dcm", scans[name])
    rows = [f"{name},{'' if name == 'f' else 'x'},train," for name in "abcdefg"]
    rows += ["h,x,test,", "i,x,train,p7", "j,x,val,P7", "copy,x,test,", "near,x,val,", "gone,x,val,"]
    (root / "prompts.csv").write_text("\n".join(["image,text,split,patient", *rows]))

    before, result = sorted(root.rglob("*")), check(root)
    expected = (
        *("images/c.png is not a", "masks/c.png is not a", "d.png is 9 × 9", "e.png has no mask"),
        *("f.png has no prompt", "'gone' is not in", "p7, is in train (i.png) and val (j.png)"),
        *("train (g.dcm) and test (h.dcm)", "are the same image", "are near-identical"),
    )
    assert [sum(part in problem for problem in result["problems"]) for part in expected] == [1] * 10
    assert [
        (p["first"]["name"], p["second"]["name"], p["second"]["split"]) for p in result["duplicates"]
    ] == [
        ("a", "copy", "test"),
        ("b", "near", "val"),
    ]
    assert (result["images"], result["empty_masks"]) == (11, 1) and SECRET not in json.dumps(result)
    assert Image.open(result["contact_sheet"]).width > 1000 and sorted(root.rglob("*")) == before


def test_sound_data_has_no_problems_with_or_without_prompts(medseg, phantoms, tmp_path):
    assert "79 (60 train, 8 val, 11 test)" in medseg("data", "check", phantoms, "--out", tmp_path)
    plain = shutil.copytree(phantoms, tmp_path / "plain", ignore=shutil.ignore_patterns("*.csv"))
    assert "another job" in medseg("data", "check", plain, "--out", tmp_path, fails=True)
    result = check(plain)
    assert (result["problems"], result["with_prompts"], result["splits"]) == ([], 0, {"unsplit": 79})
    write_png(tmp_path / "contact_sheet.png", noise(0, 4, 4))
    assert "not an earlier result" in medseg("data", "check", plain, "--out", tmp_path, fails=True)


@pytest.mark.slow
def test_busi_has_near_duplicates_and_chest_x_rays_raise_no_alarm():
    busi = check(shared("data/busi"))
    pairs = {(pair["first"]["name"], pair["second"]["name"]) for pair in busi["duplicates"]}
    assert (busi["images"], busi["empty_masks"]) == (780, 133)
    assert ("233_benign", "299_benign") in pairs and 80 < len(pairs) < 100
    assert check(shared("data/qata-cov19"))["problems"] == []


def test_prepared_data_stands_in_for_its_source(medseg, tmp_path, monkeypatch):
    root, out = tmp_path / "My scans (2026)", tmp_path / "tfds"
    write_dicom(root / "images/a.dcm", noise(0, 20, 30).astype(np.uint16) * 3, PixelSpacing=[0.3, 0.7])
    Image.fromarray(noise(1, 20, 30, 3)).save(root / "images/b.jpg")
    Image.fromarray(noise(2, 20, 30, 3)).save(root / "images/c.jpg", comment=SECRET)
    for name in "abc":
        write_png(root / f"masks/{name}.png", noise(3, 20, 30) > 99)
    write_volume(root / "images/v.nii.gz", noise(4, 3, 20, 30).astype(np.int16))
    write_volume(root / "masks/v.nii.gz", noise(5, 3, 20, 30) % 2)
    (root / "t.csv").write_text("image,text,split\nb,=1+1,test\na,é,train\nv,x,val\nc,y,train", "utf-8")
    window, views = ["--set", "data.window=100,300"], (Stretch(8), Letterbox(32, 16, False))
    expected = [contents(read(root, window="100,300"), view) for view in views]

    assert "6 images" in medseg("data", "prepare", root, "--out", out, *window)
    assert "exists" in medseg("data", "prepare", root, "--out", out, fails=True)
    (root / "masks/c.png").write_text("broken")
    assert "c.png" in medseg("data", "prepare", root, "--out", tmp_path / "failed", fails=True)
    assert not list(tmp_path.glob("failed/*")) and [path.name for path in out.iterdir()] == ["my_scans_2026"]
    shutil.rmtree(root)

    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path / "cache"))
    assert [contents(read(out), view) for view in views] == expected
    recipe = with_folders(load_recipe("l3seg-tiny"), [str(out)])
    assert with_words(recipe, list_data(recipe.data)).data.folders[0].window == (100, 300)
    with pytest.raises(UserError, match="prepared with"):
        read(out, window="0,10")

    builder = tfds.builder_from_directory(out / "my_scans_2026/1.0.0")
    assert {name: s.num_examples for name, s in builder.info.splits.items()} == {
        "train": 2,
        "validation": 3,
        "test": 1,
    }
    record = builder.as_data_source("train")[0]
    assert record["text"].decode() == "é" and record["spacing"] == pytest.approx([0.3, 0.7, 0])
    np.testing.assert_array_equal(record["mask"][..., 0], noise(3, 20, 30) > 99)
    shards = ArrayRecordDataSource([str(path) for path in out.rglob("*array_record*")])
    stored = [*(shards[row] for row in range(6)), *(path.read_bytes() for path in out.rglob("*.json"))]
    assert not any(SECRET.encode() in content for content in stored)


def test_prepared_data_keeps_every_level_of_prompts_and_any_maps(medseg, tmp_path):
    root = tmp_path / "busi"
    for kind in ("images", "masks", "attribution_map"):
        write_png(root / kind / "7_benign.png", noise(0, 8, 8) > 99)
    prompts = {"p1": "one", "p4": "few", "p6": ["x", "y"]}
    (root / "anns").mkdir()
    (root / "anns/test.json").write_text(
        json.dumps([{"img_name": "7_benign.png", "mask_name": "7_benign.png", "prompts": prompts}])
    )
    medseg("data", "prepare", root, "--out", tmp_path / "out")
    for level in ("full", "part_a", "word", "p1"):
        assert read(tmp_path / "out/busi", prompts=level)[0].prompts == read(root, prompts=level)[0].prompts
    assert read(tmp_path / "out")[0].attribution and check(tmp_path / "out")["problems"] == []


class Pets(OfflineBuilder, skip_registration=True):
    VERSION, name = tfds.core.Version("3.2.0"), "pets"

    def _info(self):
        return self.describe(
            {
                "image": tfds.features.Tensor(shape=(None, None, 1), dtype=np.uint16, encoding="zlib"),
                "label": tfds.features.ClassLabel(names=["cat"]),
                "segmentation_mask": tfds.features.Image(shape=(None, None, 1)),
                "caption": tfds.features.Text(),
            }
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(0), "validation": self._generate_examples(1)}

    def _generate_examples(self, seed):
        for row in range(2):
            grey = noise(seed + 2 * row, 6, 9)
            values = {"image": grey[..., None] * np.uint16(257), "label": 0, "caption": f"cat {row}"}
            yield row, values | {"segmentation_mask": Image.fromarray(grey % 3)}


@pytest.mark.parametrize("tfrecord", [False, True])
def test_anybodys_tfds_data_set_is_read(tmp_path, monkeypatch, tfrecord):
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path / "cache"))
    Pets(epath.Path(tmp_path / "data")).write()
    if tfrecord:  # Only TensorFlow writes that format, so the records are framed here.
        for path in list(tmp_path.rglob("*array_record*")):
            records = ArrayRecordDataSource([str(path)])
            framed = (struct.pack("<QI", len(records[i]), 0) + records[i] + bytes(4) for i in range(2))
            path.with_name(path.name.replace("array_record", "tfrecord")).write_bytes(b"".join(framed))
            path.unlink()
        info = tmp_path / "data/pets/3.2.0/dataset_info.json"
        info.write_text(info.read_text().replace("array_record", "tfrecord"))
    last = store.prepare(read(tmp_path / "data", label="2"), Stretch(8))[-1]
    assert (last.row, last.case.split, last.case.prompts) == (3, "val", ("cat 1",))
    np.testing.assert_array_equal(np.asarray(last.picture())[..., 0], noise(3, 6, 9))
    np.testing.assert_array_equal(last.read()[1].unpack(), noise(3, 6, 9) % 3 == 2)
