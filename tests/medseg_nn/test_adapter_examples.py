import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["adapt_your_model.py", "adapt_an_nnx_model.py"])
def test_an_adapted_model_learns_the_new_task(name):
    losses = runpy.run_path(str(ROOT / "examples" / name))["losses"]
    assert losses[-1] < 0.1 * losses[0]


def test_the_manual_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adapters.md").read_text("utf-8"), re.S)
    assert blocks
    exec("\n".join(blocks), {})
