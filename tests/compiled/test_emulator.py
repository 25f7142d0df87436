"""Tests the emulator: plain kernels must give torch's numbers, and planted faults must show."""

import re
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.ptxrun import Fault, Race, Unsupported, emulating


@triton.jit
def matmul_kernel(A, B, C, a_steps, b_steps, K, SIDE: tl.constexpr, STEP: tl.constexpr):
    n, k = tl.arange(0, SIDE), tl.arange(0, STEP)
    acc = tl.zeros((SIDE, SIDE), C.dtype.element_ty)
    for first in range(0, K, STEP):
        a = tl.load(A + n[:, None] * a_steps[0] + (first + k)[None, :] * a_steps[1])
        b = tl.load(B + (first + k)[:, None] * b_steps[0] + n[None, :] * b_steps[1])
        acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
    tl.store(C + n[:, None] * SIDE + n[None, :], acc)


@triton.jit
def descriptor_kernel(A, B, C, K):
    acc, row = tl.zeros((64, 64), tl.float32), tl.program_id(0) * 64
    for first in range(0, K, 64):
        acc = tl.dot(A.load([row, first]), B.load([0, first]).T, acc)
    C.store([row, 0], acc)


@triton.jit
def softmax_kernel(X, Y, Total, N):
    n = tl.arange(0, 1024)
    x = tl.load(X + tl.program_id(0) * N + n, n < N, float("-inf"))
    weights = tl.exp(x - tl.max(x))
    tl.store(Y + tl.program_id(0) * N + n, weights / tl.sum(weights), n < N)
    tl.atomic_add(Total + n, x, n < N)


@triton.jit
def flash_kernel(Q, K, V, Out, N):
    n = tl.arange(0, 64)
    tile = n[:, None] * 64 + n[None, :]
    q, acc = tl.load(Q + tile), tl.zeros((64, 64), tl.float32)
    top, total = tl.full((64,), float("-inf"), tl.float32), tl.zeros((64,), tl.float32)
    for first in range(0, N, 64):
        scores = tl.dot(q, tl.load(K + first * 64 + tile).T) / 8
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        acc = tl.dot(weights.to(q.dtype), tl.load(V + first * 64 + tile), acc * decay[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
    tl.store(Out + tile, acc / total[:, None])


@triton.jit
def copy_kernel(X, Y, shift, PTX: tl.constexpr = None, REVERSE: tl.constexpr = False):
    n = tl.arange(0, 1024)
    x = tl.load(X + tl.multiple_of(shift * 3, 4) + n)
    if PTX is not None:
        x = tl.inline_asm_elementwise(PTX, "=r,r", [x], tl.int32, True, 1)
    tl.store(Y + n, x)
    if REVERSE:
        tl.debug_barrier()
        tl.store(X + n, tl.load(Y + 1023 - n))


def close(got, expected, tolerance):
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=tolerance)


def matmul(dtype=torch.bfloat16, flips="NT", side=128, step=64, stages=3):
    """Small whole numbers, so that every dtype must be exact."""
    a, b = (torch.randint(-8, 9, shape).to(dtype) for shape in ((side, 512), (512, side)))
    a, b = (x.T.contiguous().T if flip == "T" else x for x, flip in zip((a, b), flips, strict=True))
    c = torch.empty(side, side, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    options = {"num_warps": 8 if side > 64 else 4, "num_stages": stages}
    matmul_kernel[(1,)](a, b, c, a.stride(), b.stride(), 512, side, step, **options)
    close(c, a.double() @ b.double(), 0)


def descriptors():
    a, b, c = torch.randn(100, 200).half(), torch.randn(56, 200).half(), torch.empty(100, 56)
    descriptor_kernel[(2,)](*(TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, c)), 200)
    close(c, a.double() @ b.double().T, 1e-4)


def softmax():
    x, y, total = torch.randn(3, 999), torch.empty(3, 999), torch.zeros(999)
    softmax_kernel[(3,)](x, y, total, 999)
    close(y, x.double().softmax(1), 1e-8)
    close(total, x.sum(0), 1e-6)


def flash():
    (q, k, v), out = torch.randn(3, 256, 64).half(), torch.empty(64, 64)
    flash_kernel[(1,)](q, k, v, out, 256)
    close(out, (q[:64].double() @ k.double().T / 8).softmax(1) @ v.double(), 5e-4)


def convert(dtype):
    x, y = (torch.randn(1024) * 3).to(dtype[0]), torch.empty(1024, dtype=dtype[1])
    copy_kernel[(1,)](x, y, 0)
    close(y, x.to(y.dtype), 0)


def copy(shift=0, size=1024, expected=lambda x: x, **options):
    x, y = torch.arange(size, dtype=torch.int32), torch.empty(1024, dtype=torch.int32)
    copy_kernel[(1,)](x.clone(), y, shift, **options)
    close(y, expected(x), 0)


def divergence():
    loop = "{.reg .pred p; mov.b32 $0, $1; again: sub.s32 $0, $0, 7; setp.ge.s32 p, $0, 0; "
    copy(PTX=loop + "@p bra again;}", expected=lambda x: x % 7 - 7)


BF16, FP8 = torch.bfloat16, (torch.float8_e4m3fn, torch.float8_e5m2)
MATMULS = [
    *((BF16, flips, 128, 64) for flips in ("NN", "NT", "TN", "TT")),
    *((torch.float16, *shape) for shape in (("TN", 64, 16), ("NT", 64, 16), ("NT", 64, 32))),
    *((dtype, "NT", 64, 64) for dtype in (torch.float32, torch.int8, *FP8)),
    (BF16, "NN", 32, 32),
]
reverse = partial(copy, REVERSE=True)


@pytest.mark.parametrize("shape", MATMULS, ids=lambda shape: " ".join(map(str, shape)))
def test_matmul(shape):
    with emulating(90):
        matmul(*shape)


@pytest.mark.parametrize("dtype", [BF16, torch.int32, *FP8], ids=str)
def test_conversion(dtype):
    with emulating(90):
        convert((torch.float32, dtype))
        convert((dtype, torch.float32))


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("function", [softmax, flash, divergence, descriptors, reverse])
def test_plain_kernels(function, arch):
    with emulating(arch):
        function()


@pytest.mark.parametrize("arch", [90, 80])
def test_counters(arch):
    with emulating(arch) as runs:
        matmul()
    counts = runs[0].counts
    assert counts["tensor FLOPs"] == 2 * 128 * 128 * 512
    assert counts["global bytes read"] == 32 * counts["global sectors read"] == 2 * 128 * 512 * 2
    assert counts["shared conflicts"] == 0


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (partial(copy, 3, 2000), Fault, "misaligned address"),
        (partial(copy, 4), Fault, "out of bounds"),
        (partial(copy, -4), Fault, "out of bounds"),
        (partial(copy, PTX="bfind.u32 $0, $1;"), Unsupported, "instruction bfind"),
        (partial(matmul, stages=8), OutOfResources, "shared memory"),
    ],
    ids=["false hint", "beyond the end", "before the start", "unknown", "too many stages"],
)
def test_a_faulty_kernel_raises(function, kind, message):
    with pytest.raises(kind, match=message), emulating(90):
        function()


@pytest.mark.parametrize(
    ("function", "removed", "message"),
    [
        (reverse, "bar.sync", "reads argument Y that another warp wrote"),
        (matmul, "bar.sync", "shared memory that another warp"),
        (matmul, "cp.async.wait_group", "before waiting for the copy"),
        (matmul, "wgmma.wait_group", "an unfinished wgmma"),
        (flash, "fence.proxy", "no fence.proxy.async"),
        (descriptors, "mbarrier.try_wait", "before waiting for the copy"),
    ],
)
def test_a_removed_instruction_is_a_race(function, removed, message):
    rewrite = partial(re.sub, re.escape(removed) + "[^;]*;", "")
    with pytest.raises(Race, match=message), emulating(90, rewrite=rewrite):
        function()
