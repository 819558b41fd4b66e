"""Trials on the CPU, of made-up kernels and of the real ones in the interpreter."""

import dataclasses
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from medseg_jax.models.model import Machine
from medseg_jax.models.registry import load_recipe, outline_model
from medseg_jax.runtime.kernels import choice, trial
from medseg_jax.runtime.kernels.cases import GridAttentionCase, L3Case, Operand, ShiftedWindowsCase
from medseg_nn.kernels import KernelRefused
from medseg_nn.windows import Windows

BFLOAT16 = np.dtype(jnp.bfloat16)


def refusing(x):
    warnings.warn("Too wide.", KernelRefused, stacklevel=1)
    return jnp.sin(x)


def crashing(x):
    raise RuntimeError("INTERNAL: no tiling\nand a page of HLO")


def crowded(x):
    raise jax.errors.JaxRuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory")


wrong_in_inference = jax.custom_vjp(lambda x: jnp.cos(x))
wrong_in_inference.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (dy * jnp.cos(x),))

FORMS = {
    "crowded": crowded,
    "wrong in inference": wrong_in_inference,
    "wrong in one place": lambda x: jnp.sin(x).at[0, 0].add(1),
    "right": lambda x: jnp.cos(x - jnp.pi / 2),
    "wrong": lambda x: 1.1 * jnp.sin(x),
    "wrong backward": lambda x: jax.lax.stop_gradient(jnp.sin(x) - x) + x,
    "nan in one place": lambda x: jnp.sin(x).at[0, 0].set(jnp.nan),
    "refusing": refusing,
    "crashing": crashing,
}


@dataclasses.dataclass(frozen=True)
class Sine:
    triton: str
    cudnn: str = "crashing"
    backends = ("triton", "cudnn")

    def operands(self, dtype):
        return {"x": Operand((4096, 8), dtype)}

    def __call__(self, backend, /, x):
        return jnp.sin(x) if backend == "portable" else FORMS[getattr(self, backend)](x)


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Chooses as beside a GPU, where the forms that get timed take these times, the plain one first."""
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path))
    monkeypatch.setattr(choice, "backends_on", lambda *_: ["triton", "cudnn"])

    def run(case, *seconds):
        times = iter(seconds)
        monkeypatch.setattr(trial, "_seconds", lambda _: next(times))
        return choice.choose_backends({"sine": [case]}, BFLOAT16)["sine"]

    return run


@pytest.mark.parametrize(
    ("seconds", "chosen"), [((3, 1, 2), "triton"), ((3, 2, 1), "cudnn"), ((1, 2, 3), "portable")]
)
def test_the_fastest_right_form_wins_and_is_remembered(seconds, chosen, choose):
    assert choose(Sine("right", "right"), *seconds) == choose(Sine("right", "right")) == chosen


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ("wrong", "differ"),
        ("wrong backward", "differ"),
        ("wrong in inference", "differ"),
        ("wrong in one place", "differ"),
        ("nan in one place", "by nan"),
        ("refusing", "triton: Too wide"),
        ("crashing", "triton: INTERNAL: no tiling;"),
    ],
)
def test_a_faulty_kernel_loses_however_fast_and_that_is_said_once(form, reason, choose, capsys):
    assert choose(Sine(form), 100, 1, 1) == "portable"
    said = " ".join(capsys.readouterr().err.split())
    assert "sine falls back" in said and reason in said
    assert choose(Sine(form)) == "portable" and not capsys.readouterr().err


def test_another_shape_an_edited_kernel_or_a_damaged_record_gets_a_new_trial(choose, monkeypatch, tmp_path):
    assert choose(Sine("right"), 2, 1) == "triton"
    (record,) = tmp_path.rglob("sine-*.json")
    assert json.loads(record.read_text())["outcomes"]["triton"]["seconds"] == 1
    assert choose(Sine("right", "wrong"), 1, 2) == "portable"
    record.write_text("{")
    assert choose(Sine("right"), 1, 2) == "portable"
    monkeypatch.setattr(choice, "_sources", lambda: [b"edited"])
    assert choose(Sine("right"), 2, 1) == "triton"


def test_neither_a_full_device_nor_an_unwritable_cache_ends_the_job(choose, monkeypatch, tmp_path, capsys):
    assert choose(Sine("crowded"), 1) == "portable" and not list(tmp_path.rglob("*.json"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("MEDSEG_CACHE", str(tmp_path / "file"))
    assert choose(Sine("right"), 2, 1) == "triton"
    said = capsys.readouterr().err
    assert "out of memory" in said and "cannot be kept" in said


@pytest.mark.parametrize(
    "case",
    [
        L3Case(40, 24, 16, 4),
        ShiftedWindowsCase(1, Windows(5, 5, 4, 2), 2, 16, cosine=True, trains=True),
        GridAttentionCase(1, 12, 1, 8, biased=True),
    ],
    ids=lambda case: type(case).__name__,
)
def test_our_kernels_pass_their_trials(case):
    pytest.importorskip("jax.experimental.pallas.triton", reason="this JAX has no Triton back end")
    outcome = trial.try_out([case], ["triton"], BFLOAT16)["triton"]
    assert outcome.fault is None and outcome.error > 0


@pytest.mark.parametrize(
    ("recipe", "setting", "operations"),
    [
        ("l3seg", "model.kernels", {"l3": 18, "window_attention": 4}),
        (
            "vilmedsam",
            "model.fused_attention",
            {"window_attention": 1, "global_attention": 1, "cross_attention": 1},
        ),
    ],
)
def test_a_model_takes_what_was_chosen_for_its_own_layers(recipe, setting, operations):
    def count(cases, _):
        return {name: len(each) for name, each in cases.items()}

    asked = []
    machine = Machine(BFLOAT16, 1, 10**11, lambda *question: asked.append(count(*question)) or "splash")
    for wanted in (True, False):
        assert outline_model(load_recipe(recipe, {setting: wanted}), machine)[0].module.backend == "splash"
    assert asked == [operations, {}]


def test_a_trial_does_not_grow_with_a_large_batch():
    asked = []
    machine = Machine(BFLOAT16, 1, 10**11, lambda cases, _: asked.append(cases) or "portable")
    outline_model(load_recipe("l3seg-tiny", {"train.batch_size": 256, "model.image_size": 512}), machine)
    assert {case.images for case in asked[0]["window_attention"]} == {8}
