import json

import pytest

from medseg_jax import UserError
from medseg_jax.cli import spread_values
from medseg_jax.cli.options import parse_overrides
from medseg_jax.config.recipes import data_settings, place_of, to_yaml, with_folders
from medseg_jax.config.yaml_files import built_in_recipes
from medseg_jax.models.registry import load_recipe


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_recipe_survives_being_written_and_read(name, tmp_path):
    recipe = load_recipe(name, {"data.text": "no: ${x} # é"})
    (tmp_path / "config.yaml").write_text(to_yaml(recipe), "utf-8")
    assert load_recipe(str(tmp_path / "config.yaml")) == recipe


def test_overrides_take_their_keys_type():
    assignments = ["data.text=no", "train.learning_rate=1e-4", "model.fusion=false", "train.patience=null"]
    recipe = load_recipe("l3seg", parse_overrides(assignments))
    assert (recipe.data.text, recipe.train.learning_rate) == ("no", 1e-4)
    assert (recipe.model.fusion, recipe.train.patience) == (False, None)


@pytest.mark.parametrize(
    ("source", "assignment", "message"),
    [
        ("l3seg", "train.epoch=3", "Did you mean train.epochs"),
        ("l3seg", "train.epochs=0", "train.epochs cannot be '0'"),
        ("l3seg", "train.batch_size=100000000", "train.batch_size cannot be .* 65536"),
        ("l3seg", "data.window=lung", "data.window cannot be 'lung'.*40,400.*robust"),
        ("l3seg", "train.epochs", "has no value"),
        ("l3seg-buzi", "seed=1", "Did you mean l3seg-busi"),
    ],
)
def test_mistakes_name_the_key(source, assignment, message):
    with pytest.raises(UserError, match=message):
        load_recipe(source, parse_overrides([assignment]))


def test_a_file_extends_a_recipe_and_its_folders_keep_their_settings(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(
        f"extends: l3seg\ntrain: {{epochs: 2}}\ndata: {{folders: [{{path: {tmp_path}/a, label: 2}}]}}"
    )
    recipe = with_folders(load_recipe(str(file)), [f"{tmp_path}/a/", f"{tmp_path}/b"])
    assert (recipe.train.epochs, recipe.train.batch_size) == (2, 32)
    assert [folder.label for folder in recipe.data.folders] == ["2", None]


def test_a_folder_may_be_listed_twice_but_a_key_may_not(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "extends: l3seg\ntrain:\ndata: {folders: [{path: ct, label: 1}, {path: ct, label: 2}, xray]}"
    )
    assert [folder.label for folder in with_folders(load_recipe(str(file)), []).data.folders] == [
        "1",
        "2",
        None,
    ]
    file.write_text("extends: l3seg\ntrain: {epochs: 5}\ntrain: {batch_size: 4}")
    with pytest.raises(UserError, match="the key train twice"):
        load_recipe(str(file))


def test_aliases_serve_but_may_not_multiply(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("extends: l3seg\ndata: {folders: [&a {path: a, label: [1, 2]}, {<<: *a, path: b}]}")
    assert [folder.label for folder in load_recipe(str(file)).data.folders] == ["1,2", "1,2"]
    levels = [f"a{n + 1}: &a{n + 1} {{{', '.join(f'k{k}: *a{n}' for k in range(9))}}}" for n in range(12)]
    for text in ("\n".join(["a0: &a0 1", *levels]), "train: &a {epochs: *a}", "[" * 5000):
        file.write_text(f"extends: l3seg\n{text}")
        with pytest.raises(UserError, match="not valid YAML"):
            load_recipe(str(file))


def test_a_hidden_folder_keeps_its_settings_but_cannot_be_opened():
    recipe = load_recipe("l3seg", {"data.folders": [{"path": place_of("ward/a"), "label": 2}]})
    assert [folder.label for folder in with_folders(recipe, ["ward/a/", "ward/b"]).data.folders] == [
        "2",
        None,
    ]
    with pytest.raises(UserError, match="no data to use"):
        with_folders(recipe, [])


def test_reading_data_refuses_a_key_that_it_would_ignore():
    with pytest.raises(UserError, match=r"data\.shots has no effect"):
        data_settings({"data.shots": 3})


@pytest.mark.parametrize(
    ("given", "spread"),
    [
        ("train r --data a b c --out o", "train r --data a --data b --data c --out o"),
        ("train --out o r --data a b", "train --out o r --data a --data b"),
        ("study --dry-run s --data a b", "study --dry-run s --data a --data b"),
        ("train --data a r", "train --data a r"),
        ("predict --probabilities r --text a image", "predict --probabilities r --text a image"),
    ],
)
def test_options_take_several_values(given, spread):
    assert spread_values(given.split()) == spread.split()


def test_the_papers_recipe_has_the_papers_size(medseg):
    facts = json.loads(medseg("info", "l3seg-busi", "--json"))
    assert facts["trainable_parameters"] == pytest.approx(8.2e6, rel=0.03)
    # Six layers of 24 tokens: four projections, the MLP, and attention's two products.
    assert facts["multiply_adds"]["text"] == 6 * 24 * (4 * 768**2 + 2 * 768 * 3072 + 2 * 24 * 768)
