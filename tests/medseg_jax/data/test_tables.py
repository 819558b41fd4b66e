"""Nothing in a table, and no folder beside it, is dropped or misread in silence."""

import csv
import io
import json
import zipfile

import numpy as np
import openpyxl
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st

from medseg_jax import UserError
from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data.case import shared_patients
from medseg_jax.data.formats.tables import clean_prompt, read_table
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.prompt_table import prompts_from_table
from tests.medseg_jax.data.scans import SECRET, noise, write_dicom, write_png

BINARY, PARTS = np.uint8([[0, 255]] * 2), np.uint8([[0, 1], [2, 0]])


def read(path, **changes):
    return read_cases(Folder(path=str(path)), DataSettings(**changes))


def fields(path, *names, **changes):
    found = [tuple(getattr(case, name) for name in names) for case in read(path, **changes)]
    return found if len(names) > 1 else [value for (value,) in found]


def mask_names(path):
    return [masks[0].stem for masks in fields(path, "masks")]


def write_files(root, *names, pixels=BINARY):
    for name in names:
        write_png(root / f"{name}.png", pixels)


def write_pairs(root, *names, pixels=BINARY):
    write_files(root, *(f"{kind}/{name}" for kind in ("images", "masks") for name in names), pixels=pixels)


def write_workbook(path, merged=(), **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for span in merged:
            sheet.merge_cells(span)
    path.parent.mkdir(parents=True, exist_ok=True)
    workbook.save(path)


@pytest.fixture
def folder(tmp_path):
    write_pairs(tmp_path, "a", "b", "c")
    return tmp_path


_WORDS = st.text("ab é肺,;|\t\"'\n\\0", max_size=12).map(lambda text: f"cyst {text}.")


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(
    st.lists(st.tuples(_WORDS, st.sampled_from(["train", "val", "test"])), min_size=1, max_size=4),
    st.permutations(range(4)),
    st.sampled_from([("image", "text", "split", "age"), ("File Path", " PROMPT", "phase", "notes (old)")]),
    st.sampled_from([",", ";", "\t", "|", "json", "jsonl", "columns", "xlsx"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([[], [["Scans of ward 3"], []]]),
)
def test_every_row_is_read_back_however_the_table_was_written(
    tmp_path_factory, entries, order, header, kind, encoding, title
):
    rows = [(f"{index}.png", text, split, "7") for index, (text, split) in enumerate(entries)]
    header, *cells = ([row[index] for index in order] for row in (header, *rows))
    objects = [dict(zip(header, row, strict=True)) for row in cells]
    path = (
        tmp_path_factory.getbasetemp() / f"t.{'csv' if len(kind) == 1 else kind.replace('columns', 'json')}"
    )
    if kind == "xlsx":
        write_workbook(path, notes=[["By Ann"]], cases=[*title, header, *cells])
    elif kind == "jsonl":
        path.write_text("\n".join(map(json.dumps, objects)))
    elif len(kind) > 1:
        by_column = {key: [entry[key] for entry in objects] for key in header}
        path.write_text(json.dumps(objects if kind == "json" else by_column, ensure_ascii=False), encoding)
    else:
        csv.writer(text := io.StringIO(), delimiter=kind).writerows([*title, header, *cells])
        path.write_bytes(text.getvalue().encode(encoding))
    assert [(row.cells["image"], row.prompts, row.split) for row in read_table(epath.Path(path))] == [
        (image, (" ".join(text.split()),), split) for image, text, split, _ in rows
    ]


@pytest.mark.parametrize(
    ("name", "content", "splits"),
    [
        ("t.csv", "image,text,is_test\na,x,0\nb,x,\nc,x,1", ["train", "train", "test"]),
        ("t.csv", "image,Train,Val,Holdout\na,x,,\nb,,TRUE,\nc,no,no,yes", ["train", "val", "test"]),
        ("t.csv", "image,text,,age\na,x,Training set,\nb,x,Test set,", ["train", "test"]),
        ("t.csv", "image,text,test,quality\na,x,PCR,valid\nb,x,1,valid", [None, None]),
        ("splits.json", '{"train": ["a.png", "b"], "test": ["c"]}', ["train", "train", "test"]),
        ("t.json", '{"train": {"a": "x"}, "test": [{"image": "c", "text": "x"}]}', ["train", "test"]),
        ("prompts.txt", "image\tsplit\nc\ttest", ["test"]),
    ],
)
def test_splits_are_read_as_people_mark_them(folder, name, content, splits):
    (folder / name).write_text(content)
    assert fields(folder, "split") == splits


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "image,text,is_train\na,x,1\nb,x,0", "row 3: the split is 'not train'"),
        ("t.csv", "image,text,is_valid\na,x,1\nb,x,0", "may mean usable"),
        ("t.csv", "image,text,group\na,x,train\nb,x,other\nc,x,other", "the split is 'other'"),
        ("t.csv", "image,text,fold0,fold1\na,x,train,test\nb,x,test,train", "several split columns"),
        ("t.csv", "image,mask_liver,mask_tumour\na,a.png,b.png", "several mask columns"),
        ("t.csv", "image,text,label\na,x,b.png\nb,x,", "row 3 names no mask"),
        ("t.csv", "image,text,rater\na,x,masks/b.png", "rater seems to name masks"),
        ("t.csv", "a.png,x\nimage,text\nb.png,x", "row 1 is above the header"),
        ("t.csv", 'image,text\na,"x\nb,y\nc,z\n', "unclosed quotation mark in row 2"),
        ("t.csv", "image,text,patient\na,x,p1\nb,x,\nc,x,p2\nc,y,", "on their first row only"),
        ("t.csv", "image,text\nC:\\p1\\a.png,x\nC:\\p2\\a.png,y", "both fit"),
        ("t.csv", "image,mask\na,rater2/a.png", "'rater2/a.png' is not in"),
        ("t.csv", "image,text,source\nother://z.png,x,other://z", "'other://z.png' is not in"),
        ("t.csv", "image,text,mask_value\na,x,liver", "no mask value"),
        ("t.csv", "Name,Patient\na,p1", "no header row"),
        ("t.csv", "image,Befund\na,one cyst at the left", "no header row"),
        ("test.txt", "c\n", r"test\.txt has no header row"),
        ("splits/test.txt", "c\n", "seems to give splits"),
        ("metadata/t.csv", "image,split\nc,test", "seems to give splits"),
        ("t.csv", "image,label\na,b\nb,a", "seems to name masks"),
        ("t.xls", "", "Save it as XLSX"),
        ("prompts.json", '{"a": "x"}', "is no table"),
        ("t.json", '{"a.png": "x", "a.png": "y"}', "twice"),
        (
            "t.json",
            '[{"image": "a", "mask": ["a", "b"], "text": ["x", "y", "z"]}]',
            "2 of mask and 3 of text",
        ),
        ("t.json", '[{"image": "a", "text": true}]', "the prompt is True"),
        ("t.json", '[{"image": "a", "text": [["x"], ["y"]]}]', "Write it as text"),
        ("t.json", '[{"image": "a", "text": "\\ud800"}]', "not UTF-8"),
        ("anns/test.json", '[{"img_name": "a", "mask_name": "a", "prompts": {"p6": [5]}}]', "is not text"),
    ],
)
def test_what_cannot_be_known_is_refused(folder, name, content, message):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(folder)


def test_a_prompt_that_is_no_text_is_refused():
    with pytest.raises(UserError, match="not UTF-8"):
        clean_prompt("\udce9", "`text`")


@pytest.mark.parametrize("table", ["image,target\na,masks/b.png\nb,a.png", "image,text,label\na,x,b\nb,x,a"])
def test_a_column_of_masks_is_known_by_its_files(folder, table):
    (folder / "t.csv").write_text(table)
    assert mask_names(folder) == ["b", "a"]


def test_lists_run_in_parallel_and_never_multiply(folder):
    write_files(folder, "masks/c", pixels=PARTS)
    entries = [
        {"image": "a", "mask": ["a", "b"], "text": ["liver", "tumour"], "tags": [1, 2, 3]},
        {"image": "c", "mask": "c", "text": ["liver", "tumour"], "label": [1, 2]},
    ]
    (folder / "t.json").write_text(json.dumps(entries))
    assert mask_names(folder) == ["a", "b", "c", "c"]
    assert fields(folder, "prompt", "label")[1:] == [("tumour", None), ("liver", "1"), ("tumour", "2")]
    (folder / "t.json").write_text(json.dumps([dict.fromkeys(("image", "mask", "text"), ["a"] * 30)]))
    assert len(read_table(epath.Path(folder / "t.json"))) == 30


def test_names_from_a_spreadsheet_or_another_machine_find_the_one_file_that_fits(tmp_path):
    write_pairs(tmp_path, "001", "002", "003")
    (tmp_path / "t.csv").write_text("image,text\n1,x\n2.0,y\nC:\\dev\\scans\\images\\003.png,z")
    assert fields(tmp_path, "name", "split") == [("001", None), ("002", None), ("003", None)]
    prompts = prompts_from_table(epath.Path(tmp_path / "t.csv"), fields(tmp_path, "image"))
    assert list(prompts.values()) == [["x"], ["y"], ["z"]]
    write_pairs(tmp_path, "01")
    with pytest.raises(UserError, match="1 could be"):
        read(tmp_path)


def test_folders_above_the_table_give_no_split(tmp_path):
    write_pairs(root := tmp_path / "dev/scans", "a")
    (root / "t.csv").write_text(f"image,text\n{root}/images/a.png,x")
    assert fields(root, "split") == [None]
    for split in ("train", "test"):
        write_pairs(root / split, "a")
    rows = [f"{root}/{split}/images/a.png,{root}/{split}/masks/a.png" for split in ("train", "test")]
    (root / "test/t.csv").write_text("\n".join(["image,mask", *rows]))
    assert fields(root / "test/t.csv", "split") == ["train", "test"]


def test_a_link_to_a_table_finds_images_beside_it_or_else_beside_its_target(tmp_path):
    write_pairs(tmp_path / "here", "a")
    write_pairs(tmp_path / "there", "a", "b")
    (tmp_path / "there/t.csv").write_text("image,mask\na,a\nb,b")
    (tmp_path / "here/t.csv").symlink_to(tmp_path / "there/t.csv")
    assert [image.parts[-3] for image in fields(tmp_path / "here/t.csv", "image")] == ["here", "there"]


@pytest.mark.parametrize(
    ("pixels", "rows", "setting", "labels"),
    [
        (PARTS, "a,liver,1\na,tumour,2.0\nb,both,1\nb,both,2", None, ["1", "2", "1,2"]),
        (PARTS, "a,liver,1\nb,tumour,2", None, ["1", "2"]),
        (np.uint8([[[255, 0, 0], [0, 0, 255]]]), "a,heart,red\nb,lung,#0000FF", None, ["red", "#0000ff"]),
        (BINARY, "a,cyst,benign\nb,cyst,red", None, [None, None]),
        (BINARY, "a,cyst,0\nb,cyst,1", None, [None, None]),
        (BINARY, "a,cyst,1\nb,mass,2", None, [None, None]),
        (BINARY // 255, "a,cyst,1\nb,mass,2", None, [None, None]),
        (PARTS, "a,tumour,1\nb,tumour,2", "2", ["2", "2"]),
        (PARTS, "a,healthy,0\nb,tumour,1", None, [None, None]),
        (PARTS, "a,tumour,1\nb,tumour,2", None, [None, None]),
    ],
)
def test_a_label_column_names_parts_of_masks_unless_it_is_a_diagnosis(
    tmp_path, pixels, rows, setting, labels
):
    write_pairs(tmp_path, "a", "b", pixels=pixels)
    (tmp_path / "t.csv").write_text(f"image,text,label\n{rows}")
    assert fields(tmp_path, "label", label=setting) == labels


@pytest.mark.parametrize("heading", ["patient", "Patient No.", "PID", "subj_id", "Patient's name", "case_id"])
def test_a_patient_is_one_under_any_heading_and_spelling(folder, heading):
    (folder / "t.csv").write_text(f"image,split,{heading}\na,train,001\nb,val,1.0\nc,test,10\nc,val,#N/A")
    assert list(shared_patients(read(folder))) == [
        "One patient, 001, is in train (a.png) and val (b.png). Keep each patient in one split."
    ]


def test_dicom_patients_are_the_same_in_two_folders_and_stay_unnamed(tmp_path):
    for visit, patients in (("first", "12"), ("second", "31")):
        for name, patient in zip("ab", patients, strict=True):
            write_dicom(tmp_path / visit / f"images/{name}.dcm", noise(0, 2, 2), patient=patient)
            write_files(tmp_path / visit, f"masks/{name}")
    first, second = (fields(tmp_path / visit, "patient") for visit in ("first", "second"))
    assert first[0] == second[1] and len({*first, *second}) == 3
    assert SECRET.lower() not in f"{first} {first[0]} {json.dumps(first)}".lower()


def test_a_workbook_gives_all_its_sheets_and_its_merged_cells(folder):
    header, table = ["image", "text", "patient"], folder / "t.xlsx"
    train = [header, ["a", "#N/A", "p1"], ["b", "x"]]
    write_workbook(table, ["C2:C3"], Test=[header, ["c", "x", "p2"]], train_set=train, notes=[["By Ann"]])
    assert fields(folder, "name", "prompts", "split", "patient") == [
        ("c", ("x",), "test", "p2"),
        ("a", (), "train", "p1"),
        ("b", ("x",), "train", "p1"),
    ]
    write_workbook(table, north=train, south=[header, ["c", "x"]])
    assert fields(folder, "name") == ["a", "b", "c"]
    for sheets, message in (
        ({"new": train, "old": train}, "repeats a from the sheet new"),
        ({"train": train, "more": [header, ["c", "x"]]}, "the split is 'more'"),
        ({"all": train, "more": [["c.png", "x"]]}, "sheet more has no header"),
        ({"all": [header, ["a", "x", "=B2"]]}, "formula with no value"),
        ({"all": [header, ["a", 5]]}, "the prompt is 5"),
    ):
        write_workbook(table, **sheets)
        with pytest.raises(UserError, match=message):
            read(folder)


def test_cells_far_out_in_a_workbook_cost_nothing(folder):
    write_workbook(content := folder / "near.zip", all=[["image", "text"], ["a", "x"]])
    far = "".join(f'<row r="{row}"><c r="XFD{row}" s="0"/></row>' for row in range(3, 3000))
    far += '<row r="2000000000"><c t="str"><v>b</v></c><c t="str"><v>y</v></c></row></sheetData>'
    with zipfile.ZipFile(content) as near, zipfile.ZipFile(folder / "t.xlsx", "w") as archive:
        for name in near.namelist():
            archive.writestr(name, near.read(name).replace(b"</sheetData>", far.encode()))
    assert fields(folder, "name", "prompt") == [("a", "x"), ("b", "y")]


def test_other_tables_hide_nothing_and_tables_of_splits_go_together(folder):
    (folder / "diagnoses.csv").write_bytes("Name,Diagnosis\na,bénin".encode("latin-1"))
    (folder / "grades.csv").write_text("filename,label\na.png,1\nz.png,0")
    (folder / "clinic.csv").write_text("patient_id,age\n1,60")
    (folder / "notes.txt").write_text('"Blurred, says Ann')
    (folder / "a.json").write_text('{"imagePath": "a.png", "shapes": [{"label": "x", "description": ""}]}')
    (folder / "README.txt").write_text("images, masks\nAll by Ann")
    assert fields(folder, "name") == ["a", "b", "c"]
    (folder / "train.csv").write_text("image,text\na,x")
    (folder / "test_prompts.csv").write_text("image,text\nb,x")
    assert fields(folder, "name", "split") == [("b", "test"), ("a", "train")]


def test_no_split_folder_is_dropped(tmp_path):
    for name in ("TestSet", "train", "validation_data"):
        write_pairs(tmp_path / name, "a", "b")
    write_files(tmp_path, "predictions/masks/a")
    (tmp_path / "train.txt").write_text("a\nb")
    assert fields(tmp_path, "split")[::2] == ["test", "train", "val"]
    (tmp_path / "train/t.csv").write_text("image,split\na,train\nb,val")
    assert fields(tmp_path, "split")[2:4] == ["train", "val"]
    write_pairs(tmp_path / "site2", "a")
    with pytest.raises(UserError, match="site2 holds masks that would be left out"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("beside", "named"),
    [("test/{}", "masks"), ("external/CVC/{}", "external"), ("test_{}", "test_masks"), ("{}/val", "val")],
)
def test_plain_folders_and_held_out_ones_do_not_hide_each_other(folder, beside, named):
    write_files(folder, *(f"{beside.format(kind)}/a" for kind in ("images", "masks")))
    with pytest.raises(UserError, match=f"{named} holds masks that would be left out"):
        read(folder)


def test_medclipsegs_layout_with_splits_that_number_their_images_alike(tmp_path):
    for split in ("Train", "Test"):
        write_files(tmp_path / f"{split}_Folder", "img/0", "label/m0")
        rows = [["Image", "Description", "Ground Truth"], ["0.png", split, "m0.png"]]
        write_workbook(tmp_path / f"Prompts_Folder/{split}_text.xlsx", all=rows)
    assert fields(tmp_path, "prompt", "split") == [("Train", "train"), ("Test", "test")]
    assert mask_names(tmp_path) == ["m0", "m0"]


def test_nnunets_raw_layout(tmp_path):
    write_files(tmp_path, "imagesTr/patient1_ed_0000", "labelsTr/patient1_ed", "imagesTs/b_0000")
    assert fields(tmp_path, "name", "split", "patient") == [("patient1_ed", "train", "patient1")]
    write_files(tmp_path, "labelsTs/b")
    assert fields(tmp_path, "split") == ["train", "test"]
    write_files(tmp_path, "imagesTr/patient1_ed_0001")
    with pytest.raises(UserError, match="several channels"):
        read(tmp_path)


def test_the_decathlons_layout_keeps_its_order_and_its_labelled_test_images(tmp_path):
    write_files(tmp_path, "imagesTr/a", "imagesTr/b", "labelsTr/a", "labelsTr/b", "imagesTs/c", "labelsTs/c")
    training = [{"image": f"./imagesTr/{name}.png", "label": f"./labelsTr/{name}.png"} for name in "ba"]
    facts = {"modality": {"0": "T2"}, "training": training, "test": ["./imagesTs/c.png"]}
    (tmp_path / "dataset.json").write_text(json.dumps(facts))
    assert fields(tmp_path, "name", "split") == [("b", "train"), ("a", "train"), ("c", "test")]
    (tmp_path / "dataset.json").write_text(json.dumps(facts | {"modality": {"0": "T2", "1": "ADC"}}))
    with pytest.raises(UserError, match=r"several channels for each case \(T2, ADC\)"):
        read(tmp_path)
