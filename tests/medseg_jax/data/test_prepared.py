"""What a prepared data set fixes, and what it gives away."""

import json

import numpy as np
import pytest
from array_record.python.array_record_data_source import ArrayRecordDataSource

from medseg_jax import UserError
from medseg_jax.config.settings import DataSettings
from medseg_jax.data.folders import list_data
from medseg_jax.data.prepare import prepare_data
from medseg_jax.data.samples import digests_of, map_samples
from tests.medseg_jax.data.scans import SECRET, noise, write_dicom, write_png, write_volume


def cases_of(path, **settings):
    return list_data(DataSettings(folders=[{"path": str(path)}], **settings))[0].cases


def seen_in(path, **settings):
    def describe(case, read):
        sample = read()
        arrays = sample.picture.image, sample.truth, sample.ignored
        return case.window, case.ignore, [np.asarray(each).tolist() for each in arrays]

    return list(map_samples(describe, cases_of(path, **settings)))


def prepared(root, **settings):
    return prepare_data(str(root), root.parent / "out", {"data": settings})[1]


@pytest.fixture
def pictures(tmp_path):
    mask = np.zeros((20, 30), np.uint8)
    mask[4:14, 4:14], mask[6:12, 6:12] = 255, 1
    write_png(tmp_path / "data/images/a.png", noise(0, 20, 30) // 3)
    write_png(tmp_path / "data/masks/a.png", mask)
    return tmp_path / "data"


def test_deep_images_keep_their_rule_and_version_1_its_own(tmp_path):
    root = tmp_path / "data"
    write_volume(root / "images/v.nii", noise(0, 2, 20, 30) * np.int16([1, 5])[:, None, None])
    write_volume(root / "masks/v.nii", np.uint8(noise(1, 2, 20, 30) > 200))
    folder = prepared(root)
    assert seen_in(folder) == seen_in(root) and cases_of(folder)[0].window == "robust"
    assert digests_of(cases_of(folder)) == digests_of(cases_of(root))

    index = json.loads((folder / "medseg.json").read_text())
    del index["ignore"]
    (folder / "medseg.json").write_text(json.dumps(index | {"format_version": 1, "window": None}))
    assert cases_of(folder)[0].window == cases_of(folder, window="bit_depth")[0].window == "bit_depth"
    with pytest.raises(UserError, match="prepared with bit_depth"):
        cases_of(folder, window="robust")


def test_pictures_serve_under_any_window(pictures):
    folder = prepared(pictures, label="1,255")
    for window in (None, "robust", "ct", "0,10"):
        assert seen_in(folder, window=window)[0][2] == seen_in(pictures, label="1,255", window=window)[0][2]


def test_ignored_pixels_are_kept(pictures):
    folder = prepared(pictures, ignore="255")
    assert seen_in(folder) == seen_in(pictures, ignore="255") and np.sum(seen_in(folder)[0][2][2]) == 64
    with pytest.raises(UserError, match="prepared with 255"):
        cases_of(folder, ignore="1")


def test_an_edited_index_gets_a_message(pictures):
    file = prepared(pictures, label="1,255") / "medseg.json"
    index = json.loads(file.read_text())
    (entry,) = index["cases"]
    entries = [{key: entry[key] for key in entry.keys() - {lost}} for lost in entry.keys() - {"pseudonym"}]
    entries += [entry | change for change in ({"row": 1}, {"split": "test"}, {"prompts": {}})]
    for change in ({"deep": None}, {"cases": [entry, entry]}, *({"cases": [each]} for each in entries)):
        file.write_text(json.dumps(index | change))
        with pytest.raises(UserError, match=r"medseg\.json is damaged"):
            cases_of(file.parent)


def test_damaged_records_get_a_message(pictures):
    folder = prepared(pictures, label="1,255")
    (file,) = folder.glob("*array_record*")
    content = file.read_bytes()
    for spoilt in (content[: len(content) // 2], content[:200] + bytes(100) + content[300:]):
        file.write_bytes(spoilt)
        with pytest.raises(UserError, match="Copy or prepare the data set again"):
            seen_in(folder)


def test_no_folder_is_named(tmp_path):
    rows = ["image,mask"]
    for index in range(2):
        folder = tmp_path / f"{SECRET}{index}"
        image = write_dicom(folder / "scan.dcm", noise(index, 20, 30), patient=str(index))
        rows.append(f"{image},{write_png(folder / 'mask.png', noise(index, 20, 30) > 200)}")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/cases.csv").write_text("\n".join(rows))
    folder = prepared(tmp_path / "data")
    records = ArrayRecordDataSource([str(path) for path in folder.glob("*array_record*")])
    stored = [records[0], records[1], *(path.read_bytes() for path in folder.glob("*.json"))]
    assert not any(SECRET.encode() in content for content in stored)
    first, second = cases_of(folder)
    assert first.image != second.image and first.patient != second.patient


def test_a_dicom_patient_is_the_same_in_two_prepared_data_sets(tmp_path):
    visits = []
    for visit, patients in (("first", "12"), ("second", "23")):
        root = tmp_path / visit / "data"
        for index, patient in enumerate(patients):
            write_dicom(root / f"images/{index}.dcm", noise(index, 20, 30), patient=patient)
            write_png(root / f"masks/{index}.png", noise(index, 20, 30) > 200)
        visits.append([case.patient for case in cases_of(prepared(root))])
    assert visits[0][1] == visits[1][0] and visits[0][0] not in visits[1]


def test_a_killed_job_leaves_no_scans_and_blocks_no_retry(pictures, tmp_path):
    left = write_png(tmp_path / f"out/data/.incomplete.{'0' * 32}/scan.png", noise(0, 2, 2))
    (tmp_path / "out/data/1.0.0").mkdir()
    assert len(cases_of(prepared(pictures, label="1,255"))) == 1 and not left.parent.exists()


def test_a_setting_of_training_is_refused(pictures):
    with pytest.raises(UserError, match="shots has no effect"):
        prepared(pictures, shots=1)


def test_labels_that_differ_between_splits_are_refused(tmp_path):
    root = tmp_path / "data"
    for label, name in enumerate("ab", start=1):
        write_png(root / f"images/{name}.png", noise(label, 20, 30))
        write_png(root / f"masks/{name}.png", np.pad(np.full((10, 20), label, np.uint8), 5))
    (root / "cases.csv").write_text("image,text,split\na,lung,train\nb,lung,test")
    with pytest.raises(UserError, match="labels differ"):
        prepared(root)
    assert not list(tmp_path.glob("out/*"))
