"""Faults of kernels and their launchers, on one device."""

import contextlib
import functools
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from torch.nn.attention import SDPBackend

import seqfuse
from bench.launches import real_ops_on_meta
from seqfuse.kernels.runtime import launch
from seqfuse.kernels.runtime.tiles import KERNELS
from seqfuse.layout.cache import TABLES, Cache
from seqfuse.ops.backends.base import RunningSoftmax, new_attended
from seqfuse.ops.backends.pytorch import sdpa
from seqfuse.ops.backends.triton_backends import TritonBackend
from tests.support import BACKENDS, DEVICE, ON_GPU, flash_stand_in, reference
from tests.support.cases import (
    DTYPES,
    LARGE_SCORES,
    Case,
    check_attention,
    check_block,
    far,
    with_large_scores,
)
from tests.support.compare import assert_accurate, evaluate
from tests.support.guards import dots_in_order

HALF = torch.float16  # which every backend takes
every_backend = pytest.mark.parametrize("backend", [*BACKENDS, "flash"])
every_backend_two_slow = pytest.mark.parametrize(
    "backend",
    ["torch", "fused", *(pytest.param(b, marks=pytest.mark.slow) for b in ("triton", "flash"))],
)
attention_backends = pytest.mark.parametrize("backend", ["torch", "triton", "flash"])
short_and_long = pytest.mark.parametrize("length", [9, 130])
short_or_slow = pytest.mark.parametrize("length", [9, pytest.param(130, marks=pytest.mark.slow)])
DEVICE_CASES = [
    Case((5, 4), dtype=HALF, window=(3, 2), norm=True, rope="halves", rope_shape=(4, 1, 8)),
    Case((130,), 1, 1, dtype=HALF, causal=True, norm=True, rope="adjacent"),
    Case((9,), dtype=HALF, key_lengths=(9, 4)),
]


@pytest.mark.more(except_for=4)
@attention_backends
@pytest.mark.parametrize(("axis", "length"), [(0, 5), (1, 5), (1, 130), (2, 5)])
def test_offsets_past_two_to_the_31(axis, length, backend):
    case = Case((length,), 3, 3, 8, HALF, rope="adjacent")
    if length > 128:
        case = replace(case, samples=1, heads=1)
    check_attention(case, backend, **{name: far(t, axis) for name, t in case.qkv().items()})
    if axis < 2:
        x = far(case.random(case.samples, length, 8), axis)
        check_block(replace(case, width=8), "fused" if backend == "triton" else backend, x=x)


@pytest.mark.more(except_for=1)
@short_and_long
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_offsets_past_two_to_the_31_in_a_bias(backend, length):
    case = Case((length,), samples=1, heads=3, dtype=HALF)
    for axis in range(2 if length > 128 else 3):
        check_attention(case, backend, bias=far(case.random(3, length, length), axis))


@short_or_slow
@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_offsets_past_two_to_the_31_in_weights_tables_and_cotangents(backend, length):
    case = Case((length,), 1, 2, 8, HALF, rope="adjacent", norm=True)
    tensors, rope = case.block(), case.options()["rope"]
    inputs, dout = case.qkv(), case.random(1, length, 2, 8)

    def results(place):
        weights = {
            name: place(tensors[name], i) for i, name in enumerate(["qkv_weight", "out_weight"])
        }
        tables = seqfuse.Rope(place(rope.cos, 0), place(rope.sin, 0))
        leaves = [t.detach().requires_grad_() for t in inputs.values()]
        with seqfuse.use_backend(backend):
            block = evaluate(
                lambda **t: seqfuse.attention_block(**t, num_heads=2, rope=tables),
                tensors | weights,
            )
            return block, torch.autograd.grad(seqfuse.attention(*leaves), leaves, place(dout, 1))

    torch.testing.assert_close(results(far), results(lambda t, _: t))


@contextlib.contextmanager
def launches_left_out():
    """Yields the name and the number of programs of each kernel that would have been launched."""
    grids = []

    def run(self, kernel, tile, programs, arguments):
        grids.append((kernel.fn.__name__, programs))

    with mock.patch.object(launch.Launcher, "run", run):
        yield grids


def launch_every_kernel(samples, heads, device):
    with real_ops_on_meta():
        for backend in ("triton", "fused"):
            for length in (2, 130):
                layer = seqfuse.nn.SelfAttention(8 * heads, heads, qk_norm=True, device=device)
                x, bias = (
                    torch.ones(s, device=device) for s in ((samples, length, 8 * heads), length)
                )
                with seqfuse.use_backend(backend):
                    layer(x).sum().backward()
                    layer(x, bias=bias.requires_grad_()).sum().backward()
        across = {"qk_norm": "rms_across_heads", "head_dim": 8, "device": device}
        with seqfuse.use_backend("triton"):
            seqfuse.nn.SelfAttention(8 * heads, 2, **across)(x).sum().backward()
            table = torch.ones(heads, 3, device=device, requires_grad=True)
            layer(x, bias=bias, relative_bias=table).sum().backward()
    part = new_attended(x, (samples, 1, heads, 8))
    TritonBackend().merge(RunningSoftmax(part.out, part.lse, part.lse), part, None)


@pytest.mark.parametrize(("samples", "heads"), [(70_000, 1), (1, 70_000), (700, 100)])
def test_grid_limit_of_our_kernels(samples, heads):
    with launches_left_out() as grids:
        launch_every_kernel(samples, heads, "meta")
    assert {name for name, _ in grids} == set(KERNELS)
    assert 70_000 <= max(programs for _, programs in grids) < 2**31  # on the first axis alone


@pytest.mark.parametrize("backend", ["torch", pytest.param("flash", marks=pytest.mark.slow)])
def test_grid_limit_with_70_000_groups(backend, monkeypatch):
    """PyTorch's and flash-attn's kernels put the groups of a call on an axis that is limited."""
    monkeypatch.setattr("seqfuse.ops.backends.pytorch.core.BATCH_ON_CPU", 1 << 26)
    tensors = Case((70_000, 2), 1, 1, 8, HALF).qkv()
    with mock.patch.object(sdpa, "kernel_for", wraps=sdpa.kernel_for) as asked:
        with seqfuse.use_backend(backend):
            assert_accurate(
                lambda **t: seqfuse.attention(**t, window=(1, -1))[0],
                lambda q, k, v: reference.attention(q[0], k[0], v[0]),
                tensors,
            )
        batches = [len(call.args[0][0]) for call in asked.mock_calls]
    batches = batches or [count for _, count in flash_stand_in.calls]
    assert sum(batches) == 2 * 70_000
    assert max(batches) <= 65_535


def tensor_on(device, shape):
    tensor = mock.Mock(shape=shape, device=device, is_cuda=True)
    tensor.detach().requires_grad_.return_value = tensor
    return tensor


@contextlib.contextmanager
def on_a_second_gpu():
    """Yields a maker of mock tensors there, the GPU at each of torch's checks, and the guards."""
    current, seen = [torch.device("cuda", 0)], []

    @contextlib.contextmanager
    def guard(device):
        current.append(device)
        yield
        current.pop()

    def choose_flash(*_, **__):
        seen.append(current[-1])
        return SDPBackend.FLASH_ATTENTION.value

    with (
        mock.patch.object(torch.cuda, "device", guard),
        mock.patch.object(torch, "_fused_sdp_choice", choose_flash),
    ):
        second = torch.device("cuda", 1)
        yield lambda *shape: tensor_on(second, shape), seen, current


def test_grid_limit_of_heads_in_pytorchs_kernels():
    with on_a_second_gpu() as (tensor, _, _):
        assert sdpa.kernel_for([tensor(65_535, 65_535, 2, 8)] * 3, False, 1.0, False)
        assert not sdpa.kernel_for([tensor(1, 70_000, 2, 8)] * 3, False, 1.0, False)


@pytest.mark.more(except_for=3)
@every_backend
@short_and_long
@pytest.mark.parametrize("loss", [torch.sum, lambda y: y.transpose(1, -1).contiguous()])
def test_odd_strides_of_cotangents(loss, length, backend):
    case = Case((length,), samples=1, dtype=HALF if backend == "flash" else torch.float32)
    with seqfuse.use_backend(backend):
        for name, tensors in (("attention", case.qkv()), ("attention_block", case.block())):
            more = {"num_heads": 2} if name == "attention_block" else {}
            ours, theirs = (
                lambda op=op, more=more, **t: loss(op(**t, **more))
                for op in (getattr(seqfuse, name), getattr(reference, name))
            )
            assert_accurate(ours, theirs, tensors)


def stepped(t):
    return torch.stack([t, t], -1)[..., 0]


def offset(t):
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


def backwards(t):
    """With its axes in the opposite order in memory."""
    order = list(reversed(range(t.dim())))
    return t.permute(order).contiguous().permute(order)


def expanded(t):
    """Every stride but the last is 0."""
    return t[(0,) * (t.dim() - 1)].expand(t.shape)


@pytest.mark.more(except_for=3)
@every_backend_two_slow
@short_or_slow
@pytest.mark.parametrize("layout", [stepped, offset, backwards, expanded])
def test_odd_strides_of_every_argument(layout, length, backend):
    case = Case((length,), 2 if length < 128 else 1, 2, 8, HALF, rope="adjacent", norm=True)
    rope, lengths = case.options()["rope"], torch.tensor([7, 5][: case.samples], device=DEVICE)
    options = {"rope": seqfuse.Rope(layout(rope.cos), layout(rope.sin))}
    options |= {"key_lengths": layout(lengths)} if length < 128 else {}
    more = {} if backend == "flash" else {"bias": case.random(length, length)}
    for name in ("attention", "attention_block")[backend == "fused" :]:
        tensors = (case.qkv() if name == "attention" else case.block()) | more
        options |= {} if name == "attention" else {"num_heads": 2}
        ours, theirs = (
            functools.partial(op, **options)
            for op in (getattr(seqfuse, name), getattr(reference, name))
        )
        with seqfuse.use_backend(backend):
            assert_accurate(ours, theirs, {key: layout(t) for key, t in tensors.items()})


@pytest.mark.parametrize("backend", ["torch", "triton"])
@short_and_long
def test_odd_strides_of_the_log_sum_exps_cotangent(length, backend):
    ours, theirs = (
        lambda op=op, **t: op(**t, return_lse=True)[1].sum() + 0 * t["v"].sum()
        for op in (seqfuse.attention, reference.attention)
    )
    with seqfuse.use_backend(backend):
        assert_accurate(ours, theirs, Case((length,), samples=1).qkv())


@pytest.mark.slow(except_for=36)
@pytest.mark.more(except_for=5)
@every_backend_two_slow
@pytest.mark.parametrize("length", [1, 3, pytest.param(8, marks=pytest.mark.slow), 17, 129])
@pytest.mark.parametrize("head_dim", [1, 10, 36, 72, 88, 160, 256])
def test_odd_sizes(head_dim, length, backend):
    rope = "adjacent" if head_dim > 1 else None
    case = Case((length,), 1, 2, head_dim, torch.bfloat16, norm=head_dim > 1, rope=rope, width=24)
    check_block(case, backend)


NOTHING = {
    "no samples": Case((5,), samples=0, rope="adjacent"),
    "no queries": Case((0,), key_grid=(4,)),
    "no keys": Case((4,), key_grid=(0,), lse=True),
    "an empty axis": Case((3, 0), window=(2, 2), norm=True),
}


@every_backend
@pytest.mark.parametrize("name", NOTHING)
def test_nothing_to_do(name, backend, launches):
    case = replace(NOTHING[name], dtype=HALF)
    check_attention(replace(case, lse=case.lse and backend != "flash"), backend)
    if case.key_grid is None:
        check_block(case, backend)
    assert launches == flash_stand_in.calls == []


@attention_backends
@pytest.mark.parametrize("lengths", [[0, 4, 0], [0, 0, 0]])
def test_empty_segments_at_either_end(lengths, backend):
    layer = seqfuse.nn.CrossAttention(16, 2, device=DEVICE, dtype=HALF)
    case = Case((), dtype=HALF)
    tensors = {"x": case.random(3, 5, 16), "context": case.random(1, sum(lengths), 16)}
    with seqfuse.use_backend(backend):
        got = evaluate(lambda x, context: layer(x, context, lengths), tensors)
        alone = layer(tensors["x"][1:2], tensors["context"])
    assert (got["output 0"][::2] == layer.proj.bias).all()
    torch.testing.assert_close(got["output 0"][1:2], alone)
    assert not got["gradient of x"][::2].any()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.more(except_for=2)
@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("length", [21, 135])
@pytest.mark.parametrize("learned", [False, True])
def test_fully_masked_row(learned, length, backend):
    case = Case((length,), samples=1, lse=True)
    bias = case.random(length, length)
    bias[2], bias[3, :-1] = -torch.inf, -torch.inf
    check_attention(case, backend, bias=bias if learned else bias.isfinite())
    if length < 128:  # in one launch
        check_block(replace(case, norm=True), backend, bias=bias if learned else bias.isfinite())


@pytest.mark.more(except_for=2)
@every_backend
@pytest.mark.parametrize("length", [20, 140])
def test_large_values_through_the_norm(length, backend):
    case = Case((length,), samples=1, dtype=HALF, norm=True)
    x = case.random(1, length, 32, size=300)
    check_block(case, backend, x=x, out_weight=case.random(32, 32, size=1e-3))


@pytest.mark.more(except_for=10)
@pytest.mark.parametrize("length", [pytest.param(20, marks=pytest.mark.slow), 140])
@pytest.mark.parametrize("kind", LARGE_SCORES)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("triton", torch.float32),
        *(pytest.param("triton", dtype, marks=pytest.mark.slow) for dtype in DTYPES[1:]),
        *(("torch", dtype) for dtype in DTYPES[ON_GPU:]),  # see the limits in docs/attention.md
        ("flash", HALF),
    ],
    ids=str,
)
def test_large_scores(backend, dtype, kind, length):
    case = Case((length,), samples=1, heads=1, dtype=dtype, causal=kind == "far apart, causal")
    # With nearly all weight on one key, q's gradient is a difference of terms of 1 and more. Flash
    # attention's backward rounds the two apart; see the limits in docs/attention.md.
    flash_like = dtype != torch.float32 and (backend != "torch" or ON_GPU)
    with dots_in_order():
        check_attention(case, backend, terms=float(flash_like), **with_large_scores(case, kind))


@pytest.mark.more
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("kind", ["far apart", pytest.param("all high", marks=pytest.mark.slow)])
def test_large_scores_with_a_bias_or_a_log_sum_exp_gradient(kind, backend):
    case = Case((140,), samples=1, heads=1, lse=True)
    with dots_in_order():
        for more in ({}, {"bias": case.random(140, 140)}):
            check_attention(case, backend, **with_large_scores(case, kind), **more)


def test_tuning_does_not_start_unasked(monkeypatch, tmp_path):
    monkeypatch.setenv("SEQFUSE_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(triton, "autotune", mock.Mock(side_effect=AssertionError))
    with launches_left_out() as grids, seqfuse.use_backend("triton"):
        for length in range(100, 2100, 100):
            seqfuse.attention(**Case((length,), 1, 1, 8).qkv())
    assert len(grids) == 20
    assert not list(tmp_path.iterdir())


def test_wrong_device_is_left_for_every_launch(monkeypatch):
    """Each kernel is compiled and launched with the tensors' GPU as the current one."""
    found = set()

    def compile_for(kernel, tile, arguments):
        name, compiled_on = kernel.fn.__name__, current[-1]
        return defaultdict(lambda: lambda *_: found.add((name, compiled_on, current[-1])))

    driver = mock.Mock(**{"active.get_current_device": lambda: current[-1]})
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 1)
    with (
        on_a_second_gpu() as (_, _, current),
        mock.patch.multiple(
            launch, INTERPRETED=False, compile_for=compile_for, driver=driver, _compiled={}
        ),
    ):
        launch_every_kernel(1, 1, "meta")
    assert found == {(name, 1, 1) for name in KERNELS}


def test_wrong_device_is_not_asked_which_of_pytorchs_kernels_fit():
    with on_a_second_gpu() as (tensor, seen, _):
        sdpa.kernel_for([tensor(1, 1, 2, 8)] * 3, False, 1.0, False)
    assert seen == [torch.device("cuda", 1)]


@every_backend_two_slow
@pytest.mark.parametrize("case", DEVICE_CASES, ids=["windows", "long", "key_lengths"])
def test_wrong_device_gets_no_buffer_and_no_table(case, backend, monkeypatch):
    """With meta as the default device, whatever forgets to name one has no values."""
    tensors, options = case.block(), case.options() | {"num_heads": case.heads}
    options |= {} if backend == "flash" else {"dropout_p": 0.2}
    results = []
    for default in ("meta", "cpu"):
        monkeypatch.setattr("seqfuse.layout.cache.TABLES", Cache(TABLES.limit))
        torch.manual_seed(1)
        x = tensors["x"].detach().requires_grad_()
        with seqfuse.use_backend(backend), real_ops_on_meta(), torch.device(default):
            y = seqfuse.attention_block(**tensors | {"x": x}, **options)
            results.append((y, y.grad_fn.apply(torch.ones_like(y), *[None] * 4)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", DEVICE_CASES, ids=["windows", "long", "key_lengths"])
def test_wrong_device_on_two_gpus(case, backend):
    with torch.cuda.device(1):  # the tensors are on the first
        check_block(case, backend)
