"""Which kernels a call launches, and that the interpreter's guards can fail."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError, OutOfResources

import seqfuse
from seqfuse.kernels.runtime import launch
from seqfuse.kernels.runtime.tiles import head_parts
from tests.support import ON_GPU, reference
from tests.support.cases import DTYPES, Case, check_block
from tests.support.compare import assert_accurate

NORM_ROPE = ["norm_rope_forward"] * 2
STREAMING_BACKWARD = [*NORM_ROPE, "streaming_dq", "streaming_dkdv", *["norm_rope_backward"] * 2]
LINEAR = ["linear_forward"]


@pytest.mark.parametrize(
    ("backend", "length", "expected"),
    [
        ("fused", 128, ["block_forward", *LINEAR, "short_backward", *LINEAR]),
        ("triton", 128, ["short_forward", "short_backward"]),
        (
            "fused",
            129,
            ["qkv_forward", "streaming_forward", *LINEAR * 2, *STREAMING_BACKWARD, *LINEAR],
        ),
        ("triton", 129, [*NORM_ROPE, "streaming_forward", *STREAMING_BACKWARD]),
    ],
)
def test_launches_of_a_training_step(backend, length, expected, launches):
    check_block(Case((length,), 1, 2, 72, torch.bfloat16, norm=True, rope="adjacent"), backend)
    assert launches == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [(-1, 1, 1), (2, 8, 8)])
def test_short_groups_take_one_launch_and_no_torch_arithmetic(window, dtype, launches):
    case = Case((2, 9, 8), 1, 2, 72, dtype, window=window, norm=True, rope="adjacent")
    arguments = case.block() | case.options() | {"num_heads": 2}
    with seqfuse.use_backend("fused"):
        seqfuse.attention_block(**arguments)  # builds the row table
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            seqfuse.attention_block(**arguments)
    assert launches == ["block_forward"] * 2
    names = {event.key for event in profile.key_averages()}
    assert not [
        n for n in names if any(w in n for w in ("mm", "attention_for", "mul", "index", "clone"))
    ]


@pytest.mark.parametrize(
    ("head_dim", "parts"), [(1, (16,)), (24, (32,)), (72, (64, 16)), (88, (64, 32)), (112, (128,))]
)
def test_a_head_is_not_padded_to_a_power_of_two(head_dim, parts):
    assert head_parts(head_dim) == parts


@pytest.mark.parametrize(("setting", "expected"), [("high", "tf32"), ("highest", "ieee")])
def test_float32_dots_follow_torch(setting, expected):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        assert launch.precision(torch.empty(0, device="meta")) == expected
    finally:
        torch.set_float32_matmul_precision(before)


def test_a_tile_that_does_not_fit_gives_way():
    tried = []

    class Cramped(launch.Launcher):
        def run(self, kernel, tile, programs, arguments):
            tried.append(tile)
            if tile.step > 16:
                raise OutOfResources(2, 1, "shared memory")
            super().run(kernel, tile, programs, arguments)

    tensors = Case((130,), samples=1, heads=1, dtype=torch.float16).qkv()
    with launch.using(Cramped()), seqfuse.use_backend("triton"):
        assert_accurate(seqfuse.attention, reference.attention, tensors)
        assert {tile.step for tile in tried} == {64, 32, 16}
        tried.clear()
        seqfuse.attention(**tensors)
    assert [tile.step for tile in tried] == [16]  # what did not fit is not tried again


@triton.jit
def copy(source, target, SHIFT: tl.constexpr, SPREAD: tl.constexpr):
    index = tl.arange(0, 4)
    tl.store(target + tl.program_id(0) * SPREAD + index, tl.load(source + SHIFT + index))


@pytest.mark.skipif(ON_GPU, reason="the guards watch the interpreter")
def test_the_guards_notice_stray_and_conflicting_accesses():
    source, target = torch.ones(100)[:4], torch.empty(8)
    assert target.isnan().all()
    copy[(2,)](source, target, 0, 4)
    assert target.tolist() == [1] * 8
    with pytest.raises(InterpreterError, match="outside"):
        copy[(2,)](source, target, 1, 4)
    with pytest.raises(InterpreterError, match="outside"):
        copy[(2,)](source, target, 0, 5)
    with pytest.raises(AssertionError, match="two programs"):
        copy[(2,)](source, target, 0, 3)
