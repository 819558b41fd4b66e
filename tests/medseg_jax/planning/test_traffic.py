import importlib.util
import os

import pytest

from medseg_jax.planning import traffic

PROGRAM = """HloModule step

%fused (p: bf16[4,8]) -> f32[4] {
  %p = bf16[4,8]{1,0} parameter(0)
  ROOT %inner = f32[4]{0} reduce(%p), dimensions={1}
}

%body (state: (s32[], f32[4])) -> (s32[], f32[4]) {
  %state = (s32[], f32[4]{0}) parameter(0)
  %x = f32[4]{0} get-tuple-element(%state), index=1
  %twice = f32[4]{0} fusion(%x, %x), kind=kLoop, calls=%fused
  ROOT %next = (s32[], f32[4]{0}) tuple(%x, %twice)
}

ENTRY %main (a: bf16[4,8], flags: pred[3]) -> f32[4] {
  %a = bf16[4,8]{1,0} parameter(0)
  %flags = pred[3]{0} parameter(1)
  %flat = bf16[32]{0} bitcast(%a)
  %sum = f32[4]{0} fusion(%flat, %flags), kind=kInput, calls=%fused, metadata={op_name="norm/sum"}
  %product = (bf16[4,4]{1,0}, s8[4194304]{0}) custom-call(%a, %a), custom_call_target="__cublas$gemm"
  ROOT %loop = (s32[], f32[4]{0}) while(%sum), body=%body, backend_config={"known_trip_count":{"n":"5"}}
}
"""


def test_kernels_count_with_all_they_read_and_write_and_loops_by_their_trips():
    kernels = traffic.kernels_of(PROGRAM)
    assert kernels == [
        ("sum", "fusion", "norm/sum", 64 + 3 + 16, 1),
        ("product", "__cublas$gemm", "", 64 + 64 + 32, 1),
        ("twice", "fusion", "", 3 * 16, 5),
    ]
    assert (traffic.launches(kernels), traffic.bytes_moved(kernels)) == (7, 83 + 160 + 240)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--target", "a100"], "a recipe and a card"),
        (["l3seg", "--devices", "8"], "a recipe and a card"),
        (["l3seg", "--target", "h10"], "h100"),
        (["l3seg", "--target", "A100"], "[cuda]"),
    ],
)
def test_a_plan_that_cannot_be_made_says_what_it_lacks(arguments, remedy, medseg, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if "cuda" in name else find(name, *rest)
    )
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert remedy in medseg("info", *arguments, fails=True)
