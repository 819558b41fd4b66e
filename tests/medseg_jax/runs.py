"""Reading runs."""

import json


def losses(run):
    lines = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert all(line["seconds"] > 0 for line in lines)
    return [line["loss"] for line in lines]


def assert_same_run(run, expected):
    assert losses(run) == losses(expected)
    for name in ("model/weights.safetensors", "model-last/weights.safetensors", "validation.jsonl"):
        assert (run / name).read_bytes() == (expected / name).read_bytes()
