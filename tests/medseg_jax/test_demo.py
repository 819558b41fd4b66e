import json

import pytest


@pytest.mark.slow
def test_the_demo_learns_to_follow_its_prompts(medseg, tmp_path):
    assert "report.html" in medseg("demo", "--out", tmp_path)
    metrics = json.loads((tmp_path / "eval/phantoms-test/metrics.json").read_text())
    for key in ("dice_pooled", "dice_mean"):
        assert metrics[key] >= 0.85 and metrics["controls"]["shuffled"][key] <= metrics[key] - 0.3
