import re
from pathlib import Path

import pytest

from medseg_jax.config.recipes import flatten
from medseg_jax.config.yaml_files import built_in_recipes
from medseg_jax.models.registry import load_recipe

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "heading", ["L³ on your own model", "L³Seg and the pure train step", "Simple-ViLMedSAM and M2IB"]
)
def test_the_python_examples_run(heading):
    section = (DOCS / "python.md").read_text("utf-8").partition(f"## {heading}")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], {})


@pytest.mark.parametrize("recipe", built_in_recipes())
def test_every_recipe_and_key_is_documented(recipe):
    page = (DOCS / "recipes.md").read_text("utf-8")
    names = {recipe, *flatten(load_recipe(recipe).model_dump())} - {"model.family"}
    assert {name for name in names if f"`{name}`" not in page} == set()
