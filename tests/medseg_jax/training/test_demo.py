import json

import pytest


@pytest.mark.lengthy
def test_the_demo_learns_to_follow_its_prompts_in_either_precision(medseg, tmp_path):
    def scores(precision):
        run = tmp_path / precision
        assert "report.html" in medseg("demo", "--out", run, "--set", f"model.precision={precision}")
        return json.loads((run / "eval/phantoms-test/metrics.json").read_text())

    metrics, in_bfloat16 = scores("float32"), scores("bfloat16")
    for key in ("dice_pooled", "dice_mean"):
        print(key, metrics[key], in_bfloat16[key])
        assert metrics[key] >= 0.85 and metrics["controls"]["shuffled"][key] <= metrics[key] - 0.3
        assert 0 < abs(in_bfloat16[key] - metrics[key]) <= 0.01
