"""Study files, the papers' figures in them, and the recipes that they come to. No model is built."""

import re

import pytest

from medseg_jax.config.recipes import flatten
from medseg_jax.config.settings import DataSettings, Folder, Recipe, TrainSettings
from medseg_jax.data.layouts import read_cases
from medseg_jax.errors import UserError
from medseg_jax.models.registry import MODELS, load_recipe
from medseg_jax.studies.definition import built_in_studies, load_study
from medseg_jax.studies.recognition import recognise
from medseg_jax.studies.settings import Settings, shaping_settings
from tests.support import shared

L3SEG = ("qata-cov19", "kvasir-seg", "busi")
VILMEDSAM = ("kvasir-seg", "isic", "covid-qu-ex", "chest-ct")


def printed_rows(caption, count):
    """The cells of the last rows of a table in the papers' text. Its caption may be above or below."""
    blocks = [b for path in sorted(shared("papers").iterdir()) for b in path.read_text("utf-8").split("\n\n")]
    (at,) = [i for i, block in enumerate(blocks) if block.strip().startswith(caption)]
    table = blocks[at + 1] if "\t" in blocks[at + 1] else blocks[at - 1]
    return [line.split("\t") for line in table.strip().splitlines()[-count:]]


def numbers(cells):
    return [float(cell) for cell in cells if re.fullmatch(r"\d+\.\d+", cell)]


def figures(row, names):
    scores = [score for name in names for score in (row.paper[name].dice, row.paper[name].iou)]
    return [value for value in (row.parameters, row.gflops, *scores) if value is not None]


@pytest.mark.parametrize(
    ("name", "caption", "names"),
    [
        *((f"l3seg-table{n}", f"Table {n}: ", L3SEG) for n in range(1, 6)),
        ("vilmedsam-modules", "Table 3. ", VILMEDSAM[1:]),
        ("vilmedsam-rollout", "Table 4. ", VILMEDSAM),
    ],
)
def test_the_figures_are_those_in_the_papers(name, caption, names):
    rows = load_study(name).rows
    assert [figures(row, names) for row in rows] == list(map(numbers, printed_rows(caption, len(rows))))


def test_each_module_row_switches_what_the_supplement_ticks():
    settings = Settings.of("vilmedsam-modules", {})
    models = [settings.recipe(row).model for row in settings.study.rows]
    ticks = [["check" in cell for cell in cells[:3]] for cells in printed_rows("Table 3. ", 7)]
    assert [[model.rank > 0, model.prompter, model.decoder] for model in models] == ticks


@pytest.mark.parametrize("name", ["vilmedsam-zeroshot", "vilmedsam-fewshot", "vilmedsam-prompts"])
def test_zero_shot_figures_are_those_of_the_whole_model(name):
    whole = load_study("vilmedsam-rollout").rows[-1].paper | load_study("vilmedsam-modules").rows[-1].paper
    assert load_study(name).rows[0].paper == whole


@pytest.mark.parametrize("name", built_in_studies())
def test_a_built_in_study_is_listed_documented_and_has_the_papers_settings(name, medseg, request):
    settings = Settings.of(name, {})
    assert f"{name} " in medseg("study")
    assert f"`{name}`" in (request.config.rootpath / "docs/studies.md").read_text("utf-8")
    assert not any(settings.departures(row) for row in settings.study.rows)


def test_adaptation_keeps_the_tiny_model_and_takes_the_few_shot_schedule():
    changes = {"recipe": "vilmedsam-tiny", "data.shots": "5", "adapt.train.epochs": "7"}
    settings = Settings.of("vilmedsam-fewshot", changes)
    row = settings.study.rows[1]
    first, second = settings.recipe(row), settings.adaptation(row)
    assert (first.data.shots, first.train.epochs) == (None, 30)
    assert (second.data.shots, second.train.epochs, second.train.validate_every_epochs) == (5, 7, 7)
    assert (second.model, second.train.learning_rate) == (first.model, 5e-5)
    assert "model.sam is random-tiny, not facebook/sam-vit-huge." in settings.departures(row)
    assert "In adaptation, data.shots is 5, not 10." in settings.departures(row)


def test_a_key_of_a_later_release_renames_a_run_only_when_it_is_set():
    class LaterTraining(TrainSettings):
        smoothing: float = 0.0

    class LaterRecipe(Recipe):
        train: LaterTraining

    recipe = load_recipe("l3seg")
    content, names = recipe.model_dump() | {"model": recipe.model}, shaping_settings(recipe, {})
    assert shaping_settings(LaterRecipe.model_validate(content), {}) == names
    content["train"]["smoothing"] = 0.1
    assert shaping_settings(LaterRecipe.model_validate(content), {}) != names


def test_the_defaults_that_a_runs_name_leaves_out_never_change():
    """A changed one would let a stored run pass for a new one. Change the built-in recipes instead."""
    sections = {"": Recipe, "data": DataSettings, "train": TrainSettings}
    sections |= {family: MODELS[family].Settings for family in ("l3seg", "vilmedsam")}
    defaults = flatten({n: {k: f.default for k, f in s.model_fields.items()} for n, s in sections.items()})
    released = {
        ".seed": 0,
        "data": {"prompts": "full", "validation_fraction": 0.1},
        "train": {"monitor": "dice_pooled", "validate_every_epochs": 1, "weight_decay": 0.01}
        | {"final_learning_rate": 0, "warmup_fraction": 0},
        "l3seg": {"projection": "l3", "rank": 8, "fusion": True, "image_size": 224}
        | {"zoom_probability": 0.1, "precision": "auto"},
        "vilmedsam": {"rank": 4, "prompter": True, "decoder": True, "image_size": 1024, "flips": True}
        | {"preprocessing": "sam", "attribution": "m2ib", "precision": "auto"},
    }
    assert {key: defaults[key] for key in flatten(released)} == flatten(released)


def test_a_study_file_with_another_recipe_still_owns_up_to_it(tmp_path):
    (tmp_path / "short.yaml").write_text("extends: l3seg\ntrain: {epochs: 2}")
    (tmp_path / "mine.yaml").write_text("extends: l3seg-table1\nrecipe: short.yaml")
    settings = Settings.of(str(tmp_path / "mine.yaml"), {})
    assert settings.departures(settings.study.rows[0]) == ["train.epochs is 2, not 200."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("metrik: mean", "Did you mean metric?"),
        ("rows: [{name: a}, {name: b, shear: 0.5}]", "rows.2.shear is not a key. Did you mean share?"),
        ("rows: [{name: a, share: 25}]", "rows.1.share cannot be 25"),
        ("rows: [{share: 0.5}]", "rows.1.name is missing"),
        ("rows: [{name: a}, {name: a}]", "two rows have one name"),
        ("rows: [{name: a, paper: {bussi: {dice: 1}}}]", "figures for bussi"),
        ("rows: [{name: a, set: {seed: 1}}]", "sets seed"),
        ("rows: [{name: a, adapt: l3seg}]", "needs protocol: leave-one-out"),
        ("rows: 3", "rows cannot be 3"),
        ("seeds: [1, 1]", "a seed is repeated"),
        ("title: a\ntitle: b", "the key title twice"),
    ],
)
def test_a_mistake_in_a_study_file_is_named(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_text(f"extends: l3seg-table1\n{content}")
    with pytest.raises(UserError, match=re.escape(message)):
        load_study(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("l3seg-tabel2", {}, "Did you mean l3seg-table2"),
        ("l3seg-table2", {"model.projection": "lora"}, "chooses model.projection itself"),
        ("l3seg-table4", {"data.shots": "3"}, "chooses how many images train"),
        ("l3seg-table1", {"recipe": "vilmedsam-tiny"}, "is a vilmedsam recipe"),
        ("vilmedsam-zeroshot", {"init": "runs/other"}, "chooses init itself"),
        ("l3seg-table1", {"seeds": "a"}, "seeds.1 cannot be 'a'"),
    ],
)
def test_settings_that_would_spoil_a_study_are_refused(name, changes, message):
    with pytest.raises(UserError, match=message):
        Settings.of(name, changes)


@pytest.mark.parametrize(
    ("folder", "label", "expected"),
    [
        *((name, None, name) for name in sorted({*L3SEG, *VILMEDSAM})),
        ("originals/busi", None, "busi"),
        ("covid-qu-ex", "infection", None),
        ("chest-ct", "heart", None),
    ],
)
def test_published_data_sets_are_recognised(folder, label, expected):
    cases = read_cases(Folder(path=str(shared(f"data/{folder}")), label=label), DataSettings())
    assert recognise(cases) == expected
