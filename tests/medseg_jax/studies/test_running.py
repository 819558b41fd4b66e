"""Planning, resumption and the table, on a model that trains at once."""

import csv
import gc
import json
import shutil
import statistics
from unittest import mock

import pytest
from etils import epath

import medseg_jax
from medseg_jax.config.recipes import place_of
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.errors import UserError
from tests.medseg_jax import tiny

pytestmark = pytest.mark.usefixtures("without_charts")
QUICK = ("--set", "train.epochs=1")
ELSEWHERE = "title: t\nrecipe: noted\nprotocol: leave-one-out\nseeds: [0]\nrows: [{name: a}]"
# A run records its model's code with all that it refers to, but does not look inside one of these.
WORK = mock.sentinel.work


@medseg_jax.register_model("noted")
class Noted(tiny.Tiny):
    """Notes the recipe of each run that it trains in."""

    def apply(self, variables, batch, *, train=False, key=None):
        if train:
            if len(WORK.trained) == WORK.interrupt_at:
                WORK.interrupt_at = None
                raise UserError("Stopped.")
            WORK.trained.append(self.recipe)
        return super().apply(variables, batch, train=train, key=key)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    root = tmp_path_factory.mktemp("scans")
    for seed, name in enumerate("ab"):
        write_phantoms(epath.Path(root / name), {"train": 8, "val": 2, "test": 2}, seed)
    return root


@pytest.fixture(autouse=True)
def work(monkeypatch):
    monkeypatch.setattr(gc, "collect", int)  # It takes longer than a run does.
    WORK.trained, WORK.interrupt_at = [], None
    return WORK


def scorings(out):
    """The time and the table of each, in order."""
    return sorted((path.stat().st_mtime_ns, path) for path in out.rglob("per_image.csv"))


def read(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def study_file(folder, text, name="mine"):
    (folder / f"{name}.yaml").write_text(text, "utf-8")
    return folder / f"{name}.yaml"


def on_noted(folder, table):
    return study_file(folder, f"extends: l3seg-{table}\nrecipe: noted\ncosts: []", table)


def test_the_table_has_spreads_and_the_papers_figures_beside_their_own_data(medseg, scans, tmp_path, work):
    study, out = on_noted(tmp_path, "table4"), tmp_path / "out"
    page = medseg("study", study, "--data", scans / "b", f"busi={scans}/a", "--out", out, *QUICK)
    rows, seeds = read(out / "table4.csv"), read(out / "table4-seeds.csv")
    assert [(row["dataset"], row["paper_dice"]) for row in rows] == [
        *(("busi", dice) for dice in ("77.29", "82.05", "83.61", "85.53")),
        *[("b", "")] * 4,
    ]
    metrics = [json.loads((out / seed["folder"] / "metrics.json").read_bytes()) for seed in seeds[:3]]
    dice, iou = ([100 * each[key] for each in metrics] for key in ("dice_pooled", "iou_pooled"))
    assert len(set(dice)) == 3 and float(rows[0]["dice_pooled_sd"]) == pytest.approx(statistics.stdev(dice))
    dice, iou = (f"{statistics.fmean(each):.2f} ± {statistics.stdev(each):.2f}" for each in (dice, iou))
    assert f"| busi | 25% | {dice} | 77.29 | {iou} | 62.98 | 2 | 3 of 3 |" in page
    assert page == (out / "table4.md").read_text("utf-8")
    for text in ("train.epochs is 1, not 100", "8 train images, not 623"):
        assert text in page and text in rows[0]["departures"]
    assert "not a reproduction" in page
    assert [recipe.data.shots for recipe in work.trained[:4]] == [2, 4, 6, None]
    assert len(seeds) == len(work.trained) == 24


def test_work_is_resumed_and_shared_but_never_stale(medseg, scans, tmp_path, work):
    data, out = shutil.copytree(scans / "a", tmp_path / "a"), tmp_path / "out"

    def new_work(name, *more, **options):
        before = len(work.trained), set(scorings(out))
        medseg("study", name, "--data", data, "--out", out, *QUICK, "--set", "seeds=0", *more, **options)
        return len(work.trained) - before[0], len(set(scorings(out)) - before[1])

    shares, work.interrupt_at = on_noted(tmp_path, "table4"), 1
    assert new_work(shares, fails=True) == (1, 1)
    assert [row["seeds_done"] for row in read(out / "table4.csv")] == ["1", "0", "0", "0"]
    assert new_work(shares) == (3, 3)
    assert new_work(shares, "--set", "checkpoint.every_steps=5") == (0, 0)

    whole = study_file(tmp_path, "title: t\nrecipe: noted\nrows: [{name: a, set: {model: {width: 4}}}]")
    data = data.rename(tmp_path / "moved")
    assert new_work(whole) == (0, 0)
    assert new_work(whole, "--set", "train.epochs=2") == (1, 1)
    shutil.copy(scans / "b/masks/test_000.png", data / "masks")
    assert new_work(whole) == (0, 1)
    write(data / "prompts.csv", [row | {"text": "other"} for row in read(data / "prompts.csv")])
    assert new_work(whole) == (1, 1)


def test_data_without_splits_gets_one_test_split_of_whole_patients(medseg, scans, tmp_path, work):
    data = shutil.copytree(scans / "a", tmp_path / "busi")
    rows = [
        {"image": row["image"], "text": "=1+1", "patient": index // 2}
        for index, row in enumerate(read(data / "prompts.csv"))
    ]
    write(data / "prompts.csv", rows)
    study = on_noted(tmp_path, "table1")
    page = medseg("study", study, "--data", data, "--out", tmp_path / "out", *QUICK)
    scored = [{row["name"]: row["prompt"] for row in read(table)} for _, table in scorings(tmp_path / "out")]
    assert len(scored[0]) == 4 and scored == scored[:1] * 3
    assert set(scored[0].values()) == {"'=1+1"}  # One quote keeps a spreadsheet from running it.
    patients = {epath.Path(row["image"]).stem: row["patient"] for row in rows}
    for _, table in scorings(tmp_path / "out"):
        training = [row["name"] for row in read(table.parents[2] / "splits.csv") if row["split"] != "test"]
        assert len(training) == 8
        assert not {patients[name] for name in training} & {patients[name] for name in scored[0]}
    assert "busi (unrecognised)" in page and "85.53" not in page


def test_a_left_out_data_set_never_trains_and_an_own_study_mentions_no_paper(medseg, scans, tmp_path, work):
    study, out = study_file(tmp_path, ELSEWHERE), tmp_path / "out"
    medseg("study", study, "--data", scans / "a", scans / "b", "--out", out, *QUICK)
    trained = [[folder.path for folder in recipe.data.folders] for recipe in work.trained]
    assert trained == [[str(scans / "b")], [str(scans / "a")]]
    jobs = [json.loads(table.with_name("metrics.json").read_bytes())["job"] for _, table in scorings(out)]
    assert [job["data"] for job in jobs] == [place_of(scans / "a"), place_of(scans / "b")]
    page = (out / "mine.md").read_text("utf-8")
    assert "| Dice |" in page and "paper" not in page.lower()

    copy = shutil.copytree(scans / "b", tmp_path / "c")
    shutil.copy(scans / "a/images/test_001.png", copy / "images/val_000.png")
    error = medseg("study", study, "--data", scans / "a", copy, "--out", out, *QUICK, fails=True)
    assert "val_000.png of c is also" in error and len(work.trained) == 2


def test_long_prompts_reach_scoring_alone(medseg, scans, tmp_path, work):
    study = study_file(tmp_path, ELSEWHERE.replace("{name: a}", "{name: a}, {name: b, long_prompts: true}"))
    command = ("study", study, "--data", scans / "a", scans / "b", "--out", tmp_path / "out", *QUICK)
    assert "needs --prompts" in medseg(*command, fails=True)
    write(tmp_path / "long.csv", [{"image": f"test_00{i}.png", "text": f"- long, {i}"} for i in range(2)])
    command += ("--prompts", tmp_path / "long.csv", "--set", "data.text=word")
    assert "Give its folder too" in medseg(*command, fails=True)
    medseg(*command, "--only", "a")
    assert len(work.trained) == 1
    prompts = [[row["prompt"] for row in read(table)] for _, table in scorings(tmp_path / "out")]
    assert prompts == [["word", "word"], ["'- long, 0", "'- long, 1"]]


def test_a_missing_prompt_level_leaves_its_row_blank(medseg, scans, tmp_path, work):
    study = on_noted(tmp_path, "table3")
    page = medseg("study", study, "--data", scans / "a", "--out", tmp_path / "out", *QUICK, "--set", "seed=4")
    assert "| a | Part A |  |  |  |  |  | not run |" in page and "no separate prompts" in page
    assert [(recipe.model.fusion, recipe.seed) for recipe in work.trained] == [(False, 4), (True, 4)]


def test_users_text_stays_text(medseg, scans, tmp_path):
    study = study_file(tmp_path, 'title: <b>x</b>\nrecipe: noted\nrows: [{name: "=1|[a](b)\\n_c_"}]')
    page = medseg(
        "study", study, "--data", f"@me={scans}/a", "--out", tmp_path / "out", *QUICK, "--set=seeds=0"
    )
    assert page.startswith(r"# \<b\>x\</b\>") and r"| @me | =1\|\[a\](b) \_c\_ |" in page
    for name in ("mine.csv", "mine-seeds.csv"):
        row = read(tmp_path / "out" / name)[0]
        assert (row["dataset"], row["row"][:3]) == ("'@me", "'=1")


@pytest.mark.parametrize(
    ("last_row", "arguments", "message"),
    [
        ("set: {model.rnak: 4}", (), "In the row z: model.rnak is not a setting"),
        ("set: {data.shots: 9}", (), "only 8 images"),
        ("set: {train.micro_batch_size: 5}", (), "must divide"),
        ("", ("--only", "busi"), "--only busi is not one of the data sets"),
    ],
)
def test_a_late_mistake_stops_the_study_before_it_starts(
    medseg, scans, tmp_path, work, last_row, arguments, message
):
    study = study_file(tmp_path, f"title: t\nrecipe: noted\nrows: [{{name: a}}, {{name: z, {last_row}}}]")
    error = medseg("study", study, "--data", scans / "a", "--out", tmp_path / "out", *arguments, fails=True)
    assert message in error and not work.trained and not (tmp_path / "out").exists()


def test_neither_a_dry_run_nor_a_foreign_folder_is_written_to(medseg, scans, tmp_path):
    command = ("study", "l3seg-table4", "--data", scans / "a", "--out", tmp_path, "--set=recipe=l3seg-tiny")
    page = medseg(*command, "--dry-run")
    assert "0 of 3" in page and "model.vision is random-tiny" in page
    assert not list(tmp_path.iterdir())
    (tmp_path / "l3seg-table4.md").write_text("mine")
    assert "holds no study" in medseg(*command, fails=True)
    assert (tmp_path / "l3seg-table4.md").read_text() == "mine" and not (tmp_path / "runs").exists()
