import collections
import json
import shutil
import zipfile

import numpy as np
import openpyxl
import pytest
from etils import epath
from PIL import Image

from medseg_jax import UserError
from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data import lookup
from medseg_jax.data.formats import grids
from medseg_jax.data.formats.masks import read_mask
from medseg_jax.data.layouts import read_cases
from tests.medseg_jax.data.scans import noise, write_png
from tests.support import shared

EXPECTED = [
    ("a", "masks/a.png", ("one cyst, at the left",), "train"),
    ("b", "masks/b.png", ("lésion",), "val"),
]
CLEAN = """image,mask,text,split
images/a.png,masks/a.png,"one cyst, at the left",train
images/b.png,masks/b.png,lésion,val
"""


def read(path, **settings):
    return read_cases(Folder(path=str(path)), DataSettings(**settings))


def summary(folder):
    return [(c.name, str(c.masks[0].relative_to(folder)), c.prompts, c.split) for c in read(folder)]


@pytest.fixture
def folder(tmp_path):
    for name in ("images/a.png", "images/b.png", "masks/a.png", "masks/b.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(np.zeros((4, 4), np.uint8)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        CLEAN.replace("split", "partition").replace("mask,", "label,"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Scans of 2026, by ward\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("images/", "Images\\").replace("é", "e\u0301"),
        " Image ;Mask;PROMPT;Split\nA.PNG;a.png;one cyst, at the left ;Training\nb;b;lésion;VALIDATION",
        "notes\tfile_name\ttext\tsplit\nx\ta.png\tone cyst, at the left\ttrain\n\tb.png\tlésion\tval\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(folder, table):
    (folder / "Prompts.CSV").write_bytes(table.encode())
    assert summary(folder) == EXPECTED


def test_rows_that_one_text_makes_alike_become_one_case(folder):
    (folder / "table.csv").write_text("image,mask,text\na,a,left cyst\na,b,right cyst")
    (case,) = read(folder, text="cyst")
    assert case.prompts == ("cyst",) and [mask.stem for mask in case.masks] == ["a", "b"]


def test_the_folder_nearest_to_an_image_gives_its_split(folder):
    (folder / "training/test").mkdir(parents=True)
    (folder / "images/a.png").rename(folder / "training/test/a.png")
    (folder / "table.csv").write_text("image,mask,text\ntraining/test/a.png,masks/a.png,cyst")
    assert [case.split for case in read(folder)] == ["test"]


def test_a_further_mask_stays_with_its_image_beside_one_that_counts_up(folder):
    (folder / "images/b.png").rename(folder / "images/a_1.png")
    (folder / "masks/a.png").rename(folder / "masks/a_mask.png")
    (folder / "masks/b.png").rename(folder / "masks/a_1_mask.png")
    shutil.copy(folder / "masks/a_mask.png", folder / "masks/a_mask_1.png")
    masks = {case.name: [mask.stem for mask in case.masks] for case in read(folder)}
    assert masks == {"a": ["a_mask", "a_mask_1"], "a_1": ["a_1_mask"]}


def test_a_workbook_reads_like_a_text_table(folder):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet()
    for row in (["Title"], [], ["Image", "Description", "Split"], *((n, p[0], s) for n, _, p, s in EXPECTED)):
        sheet.append(row)
    workbook.save(folder / "table.xlsx")
    assert summary(folder) == EXPECTED


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.replace('"', "").encode(), "row 2 has more cells"),
        (CLEAN.replace('left"', "left").encode(), "unclosed quotation mark"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
        (CLEAN.replace("images/b", "images/c").encode(), "row 3: the image 'images/c.png' is not in"),
        (CLEAN.replace(",val", ",").encode(), "row 3: the split is ''"),
        (CLEAN.replace("split", "prompt").encode(), "several text columns"),
        (CLEAN.replace("masks/a", "images/a").encode(), "the same file"),
        (CLEAN.replace("image,", "scan,").encode(), "no header row"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(folder, table, message):
    (folder / "prompts.csv").write_bytes(table)
    with pytest.raises(UserError, match=message):
        read(folder)


def test_paired_folders_take_one_prompt_for_all(folder):
    (folder / "images/._a.png").write_text("left by macOS")
    assert [(case.name, case.prompts) for case in read(folder, text="cyst")] == [
        ("a", ("cyst",)),
        ("b", ("cyst",)),
    ]
    (folder / "masks/b.png").unlink()
    with pytest.raises(UserError, match=r"b\.png has no mask"):
        read(folder)


def test_busi_in_medvlsms_own_layout(folder):
    for kind in ("images", "masks"):
        shutil.move(folder / kind / "a.png", folder / kind / "7_benign.png")
    entry = {
        "img_name": "7_benign.png",
        "mask_name": "7_benign.png",
        "prompts": {"p4": "few", "p6": ["x", "y"]},
    }
    (folder / "anns").mkdir()
    (folder / "anns/test.json").write_text(json.dumps([entry]))
    assert summary(folder) == [("7_benign", "masks/7_benign.png", ("x", "y"), "test")]
    assert read(folder, prompts="part_a")[0].prompts == ("few",)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("busi", {"train": 624, "val": 78, "test": 78}),
        ("kvasir-seg", {"train": 800, "val": 100, "test": 100}),
        ("qata-cov19", {"train": 900, "test": 200}),
    ],
)
def test_the_published_data_sets(name, counts):
    full, part = (read(shared(f"data/{name}"), prompts=level) for level in ("full", "part_a"))
    assert collections.Counter(case.split for case in full) == counts
    assert len({case.image for case in full}) == len(full)
    assert not any("left" in case.prompts[0] for case in part) and any(
        "left" in case.prompts[0] for case in full
    )
    if name == "busi":
        assert collections.Counter(len(case.masks) for case in full) == {1: 763, 2: 16, 3: 1}
    if name == "qata-cov19":
        assert all((case.patient is None) == case.name.startswith("covid_") for case in full)


@pytest.mark.parametrize(
    ("name", "counts", "word"),
    [
        ("isic", {None: 98}, "skin melanoma"),
        ("covid-qu-ex", {"train": 90, "val": 15, "test": 45}, "lung"),
        ("chest-ct", {None: 36}, "lung"),
        ("busi", {"train": 624, "val": 78, "test": 78}, "tumor"),
        ("kvasir-seg", {"train": 800, "val": 100, "test": 100}, "polyp"),
        ("originals/kvasir-seg", {None: 2}, "polyp"),
        ("originals/busi", {None: 3}, "tumor"),
    ],
)
def test_the_published_data_sets_bring_their_word(name, counts, word):
    cases = read(shared(f"data/{name}"), prompts="word")
    assert collections.Counter(case.split for case in cases) == counts
    assert {case.prompts for case in cases} == {(word,)}


def test_chest_ct_gives_the_lungs_alone_and_covid_qu_ex_either_kind_of_mask():
    for case in read(shared("data/chest-ct"))[::3]:
        colours = np.asarray(Image.open(case.masks[0]))
        assert np.mean(read_mask(case.masks[0], case.label) != (colours[..., 2] > 127)) < 0.002
    for label, folder in ((None, "lung masks"), ("infection", "infection masks")):
        assert {case.masks[0].parent.name for case in read(shared("data/covid-qu-ex"), label=label)} == {
            folder
        }


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(root / name)


def test_splits_come_from_paths_and_from_folders_with_their_own_tables(tmp_path):
    write_images(
        tmp_path, *(f"{split}/{kind}/a.png" for split in ("train", "test") for kind in ("images", "masks"))
    )
    for split in ("train", "test"):
        (tmp_path / split / "prompts.csv").write_text(f"image,text\na,for {split}")
    assert {(c.split, c.prompts) for c in read(tmp_path)} == {
        ("train", ("for train",)),
        ("test", ("for test",)),
    }
    write_images(tmp_path, "val/scans/a.png")
    with pytest.raises(UserError, match="val has neither"):
        read(tmp_path)

    write_images(tmp_path, "test/attribution_map/a.png")
    (tmp_path / "all.csv").write_text("image,mask\ntrain/images/a,train/masks/a\ntest/images/a,test/masks/a")
    assert [(c.split, bool(c.attribution)) for c in read(tmp_path)] == [("train", False), ("test", True)]


def test_isic_and_chest_ct_as_their_publishers_ship_them(tmp_path):
    write_images(
        tmp_path / "skin",
        "ISBI2016_ISIC_Part1_Training_Data/ISIC_0000001.jpg",
        "ISBI2016_ISIC_Part1_Training_GroundTruth/ISIC_0000001_Segmentation.png",
        "ISIC-2017_Test_v2_Data/ISIC-2017_Test_v2_Data/ISIC_0000002.jpg",
        "ISIC-2017_Test_v2_Data/ISIC-2017_Test_v2_Data/ISIC_0000002_superpixels.png",
        "ISIC-2017_Test_v2_Part1_GroundTruth/ISIC_0000002_segmentation.png",
    )
    assert [(c.name, c.split) for c in read(tmp_path / "skin")] == [
        ("ISIC_0000001", "train"),
        ("ISIC_0000002", "test"),
    ]

    write_images(tmp_path / "ct", "images/images/ID07_3.jpg", "masks/masks/ID07_mask_3.jpg")
    (tmp_path / "ct/train.csv").write_text("ImageId,MaskId\nID07_3.jpg,ID07_mask_3.jpg\n")
    (case,) = read(tmp_path / "ct", label="heart")
    assert (case.patient, case.prompts, case.label) == ("ID07", ("heart",), "#00ff00")


ROWS = [{"image": name, "text": prompts[0], "split": split} for name, _, prompts, split in EXPECTED]


@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        {"version": 2, "data": ROWS},
        {row["split"]: [{"Image": row["image"], "prompt": row["text"]}] for row in ROWS},
        {f"{row['image']}.png": {"text": row["text"], "split": row["split"]} for row in ROWS},
        {key: {str(i): row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]},
    ],
)
def test_json_reads_like_a_text_table(folder, content):
    (folder / "prompts.json").write_text(json.dumps(content), "utf-8-sig")
    (folder / "kavsir_bboxes.json").write_text(json.dumps({"a": {"height": 4, "bbox": []}}))
    assert summary(folder) == EXPECTED


def test_several_masks_of_one_image_are_joined(folder):
    write_images(folder, "masks/a_1.png", "masks/b_1.png", "images/b_1.png")
    assert [[mask.stem for mask in case.masks] for case in read(folder)] == [["a", "a_1"], ["b"], ["b_1"]]
    (folder / "t.csv").write_text("image,mask,text\na,a,cyst\na,b,cyst\na,a_1,duct")
    assert [[mask.stem for mask in case.masks] for case in read(folder)] == [["a", "b"], ["a_1"]]


def test_vast_prompts_and_tables_are_refused(folder, monkeypatch):
    workbook = openpyxl.Workbook()
    for row in (["image", "text"], ["a", "x" * 30_000]):
        workbook.active.append(row)
    workbook.save(folder / "t.xlsx")
    with pytest.raises(UserError, match="row 2: the prompt is longer"):
        read(folder)
    monkeypatch.setattr(grids, "MAX_TABLE_BYTES", 2 * (folder / "t.xlsx").stat().st_size)
    with pytest.raises(UserError, match="holds more than"):
        read(folder)


def test_qata_as_its_publisher_ariadnes_thread_and_lvit_lay_it_out(tmp_path):
    names = {"Train": "covid_1.png", "Test": "sub-S7_ses-E1_run-1.png"}
    sentence = "Bilateral infection, two areas, all left lung."
    for split, name in names.items():
        published = f"raw/QaTa-COV19/QaTa-COV19-v2/{split} Set"
        write_images(tmp_path, f"{published}/Images/{name}", f"{published}/Ground-truths/mask_{name}")
        write_images(tmp_path / "thread" / split, f"Images/{name}", f"GTs/mask_{name}")
        write_images(tmp_path / f"lvit/{split}_Folder", f"img/{name}", f"labelcol/mask_{name}")
        (tmp_path / "thread/prompt").mkdir(exist_ok=True)
        (tmp_path / f"thread/prompt/{split}.csv").write_text(f'Image,Description\nmask_{name},"{sentence}"')
    workbook = openpyxl.Workbook()
    for row in (["Image", "Description"], *([f"mask_{name}", sentence] for name in names.values())):
        workbook.active.append(row)
    workbook.save(tmp_path / "lvit/Train_Folder/Train_Val_text.xlsx")

    short = "Bilateral infection, two areas"
    for layout, prompt in (("raw", "infection"), ("thread", short), ("lvit", short)):
        found = [(c.split, c.patient, c.prompts) for c in read(tmp_path / layout, prompts="part_a")]
        assert found == [("train", None, (prompt,)), ("test", "sub-S7", (prompt,))]


def test_lvits_own_sample():
    cases = read(shared("data/lvit-monuseg"))
    assert len(cases) == 6 and {case.split for case in cases} == {"val"}
    assert cases[0].prompts == ("The nuclei density in the left is high.",)


def test_a_folder_per_patient_is_listed_once_and_by_its_own_spelling(tmp_path, monkeypatch):
    names, listed, kind = ["A", "a", *map(str, range(20))], [], type(epath.Path(tmp_path))
    for name in names:
        write_png(tmp_path / name / "scan.png", noise(0, 2, 2))
    iterdir = kind.iterdir
    monkeypatch.setattr(kind, "iterdir", lambda folder: listed.append(folder) or iterdir(folder))
    finder, root = lookup.ImageFinder(), epath.Path(tmp_path)
    assert all(finder.find(f"{n}/scan", root) == root / n / "scan.png" for n in names)
    assert listed.count(root) == 1


def test_images_among_some_of_isics_are_kept(tmp_path):
    for name in ("images/ISIC_01", "masks/ISIC_01_segmentation", "images/mine", "masks/mine"):
        write_png(tmp_path / f"{name}.png", noise(0, 2, 2))
    assert [case.name for case in read(tmp_path)] == ["ISIC_01", "mine"]


def test_an_unknown_split_under_an_unknown_heading_is_not_trained_on(tmp_path):
    write_png(tmp_path / "a.png", noise(0, 2, 2))
    write_png(tmp_path / "b.png", noise(0, 2, 2))
    (tmp_path / "t.csv").write_text("image,mask,phase\na,b,train\na,b,train\na,b,holdout")
    with pytest.raises(UserError, match="the split is 'holdout'"):
        read(tmp_path)


@pytest.mark.parametrize("part", ["xl/workbook.xml", "xl/worksheets/sheet1.xml"])
def test_a_damaged_workbook_is_named(tmp_path, part):
    workbook = openpyxl.Workbook()
    workbook.active.append(["image", "text"])
    workbook.save(tmp_path / "whole.xlsx")
    with zipfile.ZipFile(tmp_path / "whole.xlsx") as whole, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: -30 if name == part else None])
    with pytest.raises(UserError, match=r"t\.xlsx is not an Excel workbook"):
        read(tmp_path / "t.xlsx")
