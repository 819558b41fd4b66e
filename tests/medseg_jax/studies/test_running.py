"""Planning, resumption and the table, with stand-ins for training and scoring."""

import csv
import dataclasses
import shutil
import statistics
import types

import pytest
from etils import epath

from medseg_jax.data.layouts import read_cases
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.errors import UserError
from medseg_jax.models.registry import build_model, load_recipe
from medseg_jax.studies import plan, runner
from medseg_jax.studies.table import METRICS

TINY = ("--set", "recipe=l3seg-tiny")
ELSEWHERE = "title: t\nrecipe: l3seg-tiny\nprotocol: leave-one-out\nseeds: [0]\nrows: [{name: a}]"


@pytest.fixture(scope="module")
def model():
    return build_model(load_recipe("l3seg-tiny"))


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    root = tmp_path_factory.mktemp("scans")
    for seed, name in enumerate("ab"):
        write_phantoms(epath.Path(root / name), {"train": 8, "val": 2, "test": 2}, seed)
    return root


@dataclasses.dataclass
class Work:
    trained: list = dataclasses.field(default_factory=list)
    scored: list = dataclasses.field(default_factory=list)
    interrupt_at: int | None = None


@pytest.fixture(autouse=True)
def work(monkeypatch, model):
    """Records what a study asks for. A model's Dice is 0.5 + seed² / 100."""
    work, recipes = Work(), {}

    def train(recipe, out, explicit):
        if len(work.trained) == work.interrupt_at:
            work.interrupt_at = None
            raise UserError("Stopped.")
        work.trained.append(recipe)
        recipes[out] = recipe
        return types.SimpleNamespace(recipe=recipe, model=model), []

    def evaluate(segmenter, saved, job):
        data = segmenter.recipe.data
        work.scored.append([case for case in read_cases(data.folders[0], data) if case.split in job.splits])
        metrics = dict.fromkeys(METRICS, 0.25) | {"dice_pooled": 0.5 + saved.seed**2 / 100}
        return types.SimpleNamespace(metrics=metrics, remarks=[]), job.out

    monkeypatch.setattr(plan, "build_model", lambda recipe: model)
    for module in (plan, runner):
        monkeypatch.setattr(module, "gc", types.SimpleNamespace(collect=int))
    monkeypatch.setattr(runner, "train", train)
    monkeypatch.setattr(runner, "read_saved_model", recipes.get)
    monkeypatch.setattr(
        runner, "load_saved", lambda saved, _: types.SimpleNamespace(recipe=saved, model=model)
    )
    monkeypatch.setattr(runner, "evaluate_segmenter", evaluate)
    return work


def read(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def study_file(folder, text):
    (folder / "mine.yaml").write_text(text, "utf-8")
    return folder / "mine.yaml"


def test_a_study_without_a_paper_mentions_none(medseg, scans, tmp_path):
    (tmp_path / "own.yaml").write_text(ELSEWHERE)
    medseg("study", tmp_path / "own.yaml", "--data", scans / "a", scans / "b", "--out", tmp_path / "out")
    page = (tmp_path / "out/own.md").read_text("utf-8")
    assert "| Dice |" in page and "paper" not in page.lower()


def test_the_table_has_spreads_and_the_papers_figures_beside_their_own_data(medseg, scans, tmp_path, work):
    page = medseg("study", "l3seg-table4", "--data", scans / "b", f"busi={scans}/a", "--out", tmp_path, *TINY)
    rows = read(tmp_path / "l3seg-table4.csv")
    assert [(row["dataset"], row["paper_dice"]) for row in rows] == [
        *(("busi", dice) for dice in ("77.29", "82.05", "83.61", "85.53")),
        *[("b", "")] * 4,
    ]
    assert float(rows[0]["dice_pooled_sd"]) == pytest.approx(statistics.stdev([50, 51, 54]))
    assert "| busi | 25% | 51.67 ± 2.08 | 77.29 | 25.00 ± 0.00 | 62.98 | 2 | 3 of 3 |" in page
    assert page == (tmp_path / "l3seg-table4.md").read_text("utf-8")
    for text in ("model.vision is random-tiny", "8 train images, not 623"):
        assert text in page and text in rows[0]["departures"]
    assert "not a reproduction" in page
    assert [recipe.data.shots for recipe in work.trained[:4]] == [2, 4, 6, None]
    assert len(read(tmp_path / "l3seg-table4-seeds.csv")) == len(work.trained) == 24


def test_work_is_resumed_and_shared_but_never_stale(medseg, scans, tmp_path, work):
    data, out = shutil.copytree(scans / "a", tmp_path / "a"), tmp_path / "out"

    def new_work(name, *more, **options):
        before = len(work.trained), len(work.scored)
        medseg("study", name, "--data", data, "--out", out, *TINY, "--set", "seeds=0", *more, **options)
        return len(work.trained) - before[0], len(work.scored) - before[1]

    work.interrupt_at = 1
    assert new_work("l3seg-table4", fails=True) == (1, 1)
    assert [row["seeds_done"] for row in read(out / "l3seg-table4.csv")] == ["1", "0", "0", "0"]
    assert new_work("l3seg-table4") == (3, 3)
    assert new_work("l3seg-table4", "--set", "checkpoint.every_steps=5") == (0, 0)

    whole = study_file(tmp_path, "title: t\nrecipe: l3seg\nrows: [{name: a, set: {model: {rank: 8}}}]")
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
    study = study_file(tmp_path, "extends: l3seg-table1\ncosts: []")
    page = medseg("study", study, "--data", data, "--out", tmp_path / "out", *TINY)
    assert len(work.scored[0]) == 4 and work.scored == work.scored[:1] * 3
    assert {case.prompts for case in work.scored[0]} == {("=1+1",)}
    for recipe in work.trained:
        training = [case for case in read_cases(recipe.data.folders[0], recipe.data) if case.split != "test"]
        assert len(training) == 8
        assert not {case.patient for case in training} & {case.patient for case in work.scored[0]}
    assert "busi (unrecognised)" in page and "85.53" not in page


def test_a_left_out_data_set_never_trains(medseg, scans, tmp_path, work):
    study, out = study_file(tmp_path, ELSEWHERE), tmp_path / "out"
    medseg("study", study, "--data", scans / "a", scans / "b", "--out", out)
    trained = [[folder.path for folder in recipe.data.folders] for recipe in work.trained]
    assert trained == [[str(scans / "b")], [str(scans / "a")]]
    assert [cases[0].image.parent.parent.name for cases in work.scored] == ["a", "b"]

    copy = shutil.copytree(scans / "b", tmp_path / "c")
    shutil.copy(scans / "a/images/test_001.png", copy / "images/val_000.png")
    error = medseg("study", study, "--data", scans / "a", copy, "--out", out, fails=True)
    assert "val_000.png of c is also" in error and len(work.trained) == 2


def test_long_prompts_reach_scoring_alone(medseg, scans, tmp_path, work):
    study = study_file(tmp_path, ELSEWHERE.replace("{name: a}", "{name: a}, {name: b, long_prompts: true}"))
    command = ("study", study, "--data", scans / "a", scans / "b", "--out", tmp_path / "out")
    assert "needs --prompts" in medseg(*command, fails=True)
    write(tmp_path / "long.csv", [{"image": f"test_00{i}.png", "text": f"- long, {i}"} for i in range(2)])
    command += ("--prompts", tmp_path / "long.csv", "--set", "data.text=word")
    assert "Give its folder too" in medseg(*command, fails=True)
    medseg(*command, "--only", "a")
    assert len(work.trained) == 1
    prompts = [[case.prompts[0] for case in cases] for cases in work.scored]
    assert prompts == [["word", "word"], ["- long, 0", "- long, 1"]]


def test_a_missing_prompt_level_leaves_its_row_blank(medseg, scans, tmp_path, work):
    page = medseg("study", "l3seg-table3", "--data", scans / "a", "--out", tmp_path, *TINY, "--set", "seed=4")
    assert "| a | Part A |  |  |  |  |  | not run |" in page and "no separate prompts" in page
    assert [(recipe.model.fusion, recipe.seed) for recipe in work.trained] == [(False, 4), (True, 4)]


def test_users_text_stays_text(medseg, scans, tmp_path):
    study = study_file(tmp_path, 'title: <b>x</b>\nrecipe: l3seg-tiny\nrows: [{name: "=1|[a](b)\\n_c_"}]')
    page = medseg("study", study, "--data", f"@me={scans}/a", "--out", tmp_path / "out")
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
    study = study_file(
        tmp_path, f"title: t\nrecipe: l3seg-tiny\nrows: [{{name: a}}, {{name: z, {last_row}}}]"
    )
    error = medseg("study", study, "--data", scans / "a", "--out", tmp_path / "out", *arguments, fails=True)
    assert message in error and not work.trained and not (tmp_path / "out").exists()


def test_neither_a_dry_run_nor_a_foreign_folder_is_written_to(medseg, scans, tmp_path, work):
    command = ("study", "l3seg-table4", "--data", scans / "a", "--out", tmp_path, *TINY)
    assert "0 of 3" in medseg(*command, "--dry-run")
    assert not list(tmp_path.iterdir())
    (tmp_path / "l3seg-table4.md").write_text("mine")
    assert "holds no study" in medseg(*command, fails=True)
    assert (tmp_path / "l3seg-table4.md").read_text() == "mine" and not work.trained
