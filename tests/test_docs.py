import re
from pathlib import Path

import pytest

from medseg_jax.config.recipes import flatten
from medseg_jax.config.roles import Occasion, Role
from medseg_jax.config.yaml_files import built_in_recipes
from medseg_jax.models.registry import load_recipe

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("python.md", "Train, predict and score"),
        ("python.md", "L³Seg and the pure train step"),
        ("python.md", "Simple-ViLMedSAM and M2IB"),
        ("extending.md", "Your own parts"),
        ("l3seg.md", "Your own encoder"),
    ],
)
def test_the_python_examples_run(page, heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (DOCS / page).read_text("utf-8").partition(f"# {heading}")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], {})


@pytest.mark.parametrize("recipe", built_in_recipes())
def test_every_recipe_and_key_is_documented(recipe):
    page = (DOCS / "recipes.md").read_text("utf-8")
    names = {recipe, *flatten(load_recipe(recipe).model_dump())} - {"model.family"}
    assert {name for name in names if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("family", ["l3seg", "vilmedsam"])
def test_the_table_of_roles_is_right(family):
    recipe, page = load_recipe(family), (DOCS / "recipes.md").read_text("utf-8")
    rows = re.findall(r"^\| `([A-Z_]+)` \| (.*?) \| (\w+) \| (\w+) \| (\w+) \|", page, re.M)
    assert {name for name, *_ in rows} == set(Role.__members__)
    for name, keys, *answers in rows:
        assert [answer == "Yes" for answer in answers] == list(map(Role[name].may_change, Occasion))
        named = set(re.findall("`(.*?)`", keys)) & flatten(recipe.model_dump()).keys()
        assert {recipe.role_of(key) for key in named} <= {Role[name]}
