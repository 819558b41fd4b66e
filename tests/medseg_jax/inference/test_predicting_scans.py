import gzip
import json
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from PIL import Image

import medseg_jax
from tests.medseg_jax.data.scans import SECRET, write_dicom, write_png, write_volume

PROMPT = "the bright lesion"


def test_every_kind_of_file_gets_the_models_window_and_one_mask(medseg, tiny_run, phantoms, tmp_path):
    model, scans, out = (
        shutil.copytree(tiny_run / "model", tmp_path / "m"),
        tmp_path / "in",
        tmp_path / "o",
    )
    description = json.loads((model / "model.json").read_text("utf-8"))
    description["recipe"]["data"]["folders"][0]["window"] = [1127.5, 255]
    (model / "model.json").write_text(json.dumps(description))
    greys = np.stack([np.asarray(Image.open(phantoms / f"images/test_00{i}.png"))[:, :100] for i in range(3)])
    deep = greys.astype(np.uint16) + 1000
    write_png(scans / "plain.png", greys[1])
    write_png(scans / "deep.png", deep[1])
    write_dicom(scans / "1.2.3", deep[1], WindowCenter=0, WindowWidth=10)
    volume = nibabel.load(write_volume(tmp_path / "v.nii", deep)).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(volume, scans / "v.nii.gz")
    (scans / "cut.nii.gz").write_bytes((scans / "v.nii.gz").read_bytes()[:5000])

    command = ["predict", model, scans, "--text", PROMPT, "--probabilities", "--out", out]
    assert medseg(*command, fails=True).count("cut.nii.gz") == 1
    expected, written = np.asarray(Image.open(out / "plain.png")) > 0, nibabel.load(out / "v.nii.gz")
    assert 0 < expected.mean() < 1
    for name in ("deep.png", "1.2.3.png"):
        np.testing.assert_array_equal(np.asarray(Image.open(out / name)) > 0, expected)
    np.testing.assert_array_equal(written.affine, volume.affine)
    np.testing.assert_array_equal(
        written.as_reoriented([[1, 1], [2, -1], [0, -1]]).get_fdata().T[1], expected
    )
    np.testing.assert_array_equal(
        nibabel.load(out / "probabilities/v.nii.gz").get_fdata() > 0.5, written.dataobj
    )
    for path in out.rglob("*.*"):
        content = path.read_bytes()
        assert SECRET.encode() not in (gzip.decompress(content) if path.suffix == ".gz" else content)

    segmenter = medseg_jax.load(model)
    np.testing.assert_array_equal(segmenter.predict(scans / "v.nii.gz", PROMPT), written.dataobj)
    np.testing.assert_array_equal(segmenter.logits(deep[1], PROMPT), segmenter.logits(greys[1], PROMPT))
    assert medseg_jax.load(model, {"data.window": "0,10"}).window == (0, 10)
    folders = [{"path": "a", "window": "0,10"}, {"path": "b", "window": "0,20"}]
    with pytest.raises(medseg_jax.UserError, match="several windows"):
        medseg_jax.load(model, {"data.folders": folders}).predict(deep[1], PROMPT)
    inputs = ["predict", model, scans / "v.nii.gz", "--text", PROMPT, "--out"]
    namesakes = write_volume(tmp_path / "v.nii.gz", deep[:2]), write_png(tmp_path / "plain.png", greys[0])
    for namesake in namesakes:
        assert "another image" in medseg(
            "predict", model, namesake, "--text", PROMPT, "--out", out, fails=True
        )
    assert "not an earlier result" in medseg(*inputs, scans, fails=True)
    assert "1 mask" in medseg(*inputs, out)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("inference.predict", "tensorflow_datasets grain pydicom nibabel matplotlib scipy.ndimage"),
        ("data.checks.check", "jax"),
    ],
)
def test_commands_import_only_what_they_need(module, unwanted):
    code = f"import sys, medseg_jax.{module}; print(*set(sys.argv) & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code, *unwanted.split()], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "")
