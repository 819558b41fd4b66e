"""Reading runs, and stepping into one as it trains."""

import json

from medseg_jax.training.trainer import Trainer


def losses(run):
    lines = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert all(line["seconds"] > 0 for line in lines)
    return [line["loss"] for line in lines]


def assert_same_run(run, expected):
    assert losses(run) == losses(expected)
    for name in ("model/weights.safetensors", "model-last/weights.safetensors", "validation.jsonl"):
        assert (run / name).read_bytes() == (expected / name).read_bytes()


def before_step(monkeypatch, number, action):
    """Calls `action` on the batch before the given step of this process."""
    step, count = Trainer.step, iter(range(1, 10**6))
    monkeypatch.setattr(
        Trainer, "step", lambda self, b: step(self, action(b) or b if next(count) == number else b)
    )
