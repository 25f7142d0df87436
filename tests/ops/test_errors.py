"""Bad input raises a ValueError or TypeError that names it, on every rank, and harms nothing."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse import Rope, SequenceParallel
from seqfuse.ops.backends import selection
from tests.support import DEVICE, environment
from tests.support.cases import Case, check_block
from tests.support.ranks import on_ranks
from tests.support.sharded import sharded

CASE = Case((4, 3), heads=2, head_dim=8)


def ones(*shape, dtype=torch.float32, device=DEVICE):
    return torch.ones(shape, dtype=dtype, device=device)


def rope(*shape):
    return Rope(ones(*shape), ones(*shape))


SHARED = [
    (ValueError, "window", {"window": (2,)}),
    (ValueError, "window", {"window": (2, 0)}),
    (ValueError, "window", {"window": (2, -2)}),
    (TypeError, "window", {"window": 2}),
    (TypeError, "window", {"window": (2, 1.5)}),
    (ValueError, "shift", {"shift": (1, 1)}),
    (ValueError, "shift", {"window": (2, 2), "shift": (1,)}),
    (TypeError, "causal", {"causal": "yes"}),
    (TypeError, "scale", {"scale": "big"}),
    (ValueError, "scale", {"scale": float("nan")}),
    (ValueError, "dropout_p", {"dropout_p": 1.5}),
    (ValueError, "bias", {"bias": ones(12, 11)}),
    (TypeError, "bias", {"bias": ones(12, 12, dtype=torch.int64)}),
    (ValueError, "key_lengths", {"key_lengths": [1]}),
    (ValueError, "key_lengths", {"key_lengths": [1, 13]}),
    (ValueError, "key_lengths", {"key_lengths": [1, -1]}),
    (TypeError, "key_lengths", {"key_lengths": [1.0, 2.0]}),
    (ValueError, "key_lengths", {"key_lengths": ones(2, dtype=torch.int64, device="meta")}),
    (TypeError, "rope", {"rope": (ones(8), ones(8))}),
    (ValueError, "rope", {"rope": rope(4, 3, 1, 10)}),
    (ValueError, "rope", {"rope": rope(12, 1, 8)}),
    (ValueError, "rope", {"rope": rope(4, 3, 1, 8).to("meta")}),
    (TypeError, "parallel", {"parallel": True}),
    (ValueError, "process group", {"parallel": SequenceParallel()}),
    (ValueError, "shard_sizes", {"shard_sizes": (4,)}),
    (ValueError, "replicated needs a 1-D grid", {"replicated": (1, 0)}),
    (TypeError, "replicated must be two ints", {"replicated": 3}),
]
ATTENTION = [
    (TypeError, "q", {"q": [1.0]}),
    (ValueError, "q", {"q": ones(2, 2, 8)}),
    (TypeError, "q", {"q": ones(2, 4, 3, 2, 8, dtype=torch.int32)}),
    (TypeError, "k", {"k": ones(2, 4, 3, 2, 8, dtype=torch.half)}),
    (ValueError, "k", {"k": ones(2, 4, 3, 2, 8, device="meta")}),
    (ValueError, "k", {"k": ones(1, 4, 3, 2, 8)}),
    (ValueError, "k", {"k": ones(2, 4, 3, 3, 8)}),
    (ValueError, "v", {"v": ones(2, 4, 3, 2, 4)}),
    (ValueError, "window", {"k": ones(2, 5, 2, 8), "v": ones(2, 5, 2, 8), "window": (2, 2)}),
    (ValueError, "rope", {"k": ones(2, 4, 3, 1, 8), "v": ones(2, 4, 3, 1, 8), "rope": rope(2, 8)}),
]
BLOCK = [
    (ValueError, "x", {"x": ones(2, 16)}),
    (ValueError, "num_heads", {"num_heads": 3}),
    (TypeError, "num_heads", {"num_heads": 2.0}),
    (ValueError, "qkv_weight", {"qkv_weight": ones(48, 15)}),
    (TypeError, "qkv_weight", {"qkv_weight": None}),
    (ValueError, "qkv_bias", {"qkv_bias": ones(16)}),
    (ValueError, "out_weight", {"out_weight": ones(16, 8)}),
    (TypeError, "out_bias", {"out_bias": ones(16, dtype=torch.half)}),
    (ValueError, "k_norm_weight", {"k_norm_weight": ones(12)}),
    (ValueError, "norm_eps", {"norm_eps": -1.0}),
]


@pytest.mark.parametrize(("kind", "name", "change"), SHARED + ATTENTION)
def test_attention(kind, name, change):
    with pytest.raises(kind, match=rf"\b{name}\b"):
        seqfuse.attention(**CASE.qkv() | change)


@pytest.mark.parametrize(("kind", "name", "change"), SHARED + BLOCK)
def test_attention_block(kind, name, change):
    with pytest.raises(kind, match=rf"\b{name}\b"):
        seqfuse.attention_block(**CASE.block() | {"num_heads": 2} | change)


@pytest.mark.parametrize(
    ("kind", "name", "make"),
    [
        (ValueError, "dim", lambda: SequenceParallel(dim=0)),
        (ValueError, "chunks", lambda: SequenceParallel(chunks=0)),
        (TypeError, "chunks", lambda: SequenceParallel(chunks=2.0)),
        (ValueError, "strategy", lambda: SequenceParallel(strategy="odysseus")),
        (TypeError, "group", lambda: SequenceParallel(group=[0, 1])),
        (ValueError, "pairs", lambda: Rope(ones(2), ones(2), "interleaved")),
        (ValueError, "cos", lambda: Rope(ones(3), ones(3))),
        (ValueError, "sin", lambda: Rope(ones(2), ones(2).requires_grad_())),
        (ValueError, "name", lambda: seqfuse.use_backend("cuda").__enter__()),
        (ValueError, "num_heads", lambda: seqfuse.nn.SelfAttention(10, 3)),
        (TypeError, "qk_norm", lambda: seqfuse.nn.SelfAttention(8, 2, qk_norm=1)),
        (ValueError, "context_dim", lambda: seqfuse.nn.CrossAttention(8, 2, context_dim=0)),
    ],
)
def test_constructors(kind, name, make):
    with pytest.raises(kind, match=rf"\b{name}\b"):
        make()


@pytest.mark.parametrize("backend", ["triton", "fused"])
@pytest.mark.parametrize(
    ("kind", "name", "case"),
    [
        (TypeError, "float64", Case((3,), dtype=torch.float64)),
        (ValueError, "256", Case((3,), head_dim=257)),
    ],
)
def test_a_named_backend_does_not_fall_back(kind, name, case, backend):
    with seqfuse.use_backend(backend), pytest.raises(kind, match=name):
        seqfuse.attention(**case.qkv())
    assert seqfuse.attention(**case.qkv()).isfinite().all()


def test_cpu_tensors_need_the_interpreter():
    code = "import seqfuse, torch; q = torch.ones(1, 2, 1, 8); seqfuse.attention(q, q, q)"
    env = environment.without_interpreter() | {"SEQFUSE_BACKEND": "fused"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "TRITON_INTERPRET=1" in done.stderr.splitlines()[-1]


def rank_one_differs(kind, name, change, backend="auto"):
    arguments = CASE.block() | {"num_heads": 2, "parallel": SequenceParallel()}
    odd = dist.get_rank() == 1
    if odd:
        arguments |= {key: v(arguments[key]) if callable(v) else v for key, v in change.items()}
    with pytest.raises(kind, match=name), seqfuse.use_backend(backend):
        seqfuse.attention_block(**arguments)
    check_block(CASE, "torch", sharded(seqfuse.attention_block, SequenceParallel()))


@pytest.mark.parametrize(
    ("kind", "name", "change"),
    [
        (ValueError, "window", {"window": (0, 1)}),
        (TypeError, "qkv_weight", {"qkv_weight": torch.Tensor.half}),
        (ValueError, "ranks disagree on window", {"window": (2, 2)}),
        (ValueError, "ranks disagree on causal", {"causal": True}),
        (ValueError, "ranks disagree on (num_)?heads", {"num_heads": 4}),
        (ValueError, "ranks disagree on chunks", {"parallel": SequenceParallel(chunks=2)}),
        (ValueError, "ranks disagree on dim", {"parallel": SequenceParallel(dim=2)}),
        (ValueError, "parallel.dim", {"parallel": SequenceParallel(dim=3)}),
        (ValueError, "ranks disagree on the shape of x", {"x": ones(2, 4, 2, 16)}),
        (ValueError, "ranks disagree on the shape of out_bias", {"out_bias": None}),
        (
            ValueError,
            "ranks disagree on the dtype of x",
            dict.fromkeys(CASE.block(), torch.Tensor.half),
        ),
    ],
)
def test_one_ranks_fault_raises_on_all(kind, name, change):
    on_ranks(3, rank_one_differs, kind, name, change)


def test_one_ranks_backend_refusal_raises_on_all():
    change = dict.fromkeys(CASE.block(), torch.Tensor.double)
    on_ranks(3, rank_one_differs, TypeError, "float64", change, "fused")


def faults_with_sizes_given():
    arguments = CASE.block() | {"num_heads": 2, "parallel": SequenceParallel()}
    if dist.get_rank() == 1:  # it must raise without waiting for a rank that never comes
        with pytest.raises(ValueError, match="shard_sizes"):
            seqfuse.attention_block(**arguments, shard_sizes=(4, 5))
    for sizes in (None, (4, 4)):  # a table for the shard, not for the whole grid
        with pytest.raises(ValueError, match="rope must broadcast"):
            seqfuse.attention_block(**arguments, rope=rope(4, 3, 1, 8), shard_sizes=sizes)
    for sizes in ((4,), (4, -4), "44"):
        with pytest.raises((TypeError, ValueError), match="shard_sizes"):
            seqfuse.attention_block(**arguments, shard_sizes=sizes)


def test_faults_with_sizes_given():
    on_ranks(2, faults_with_sizes_given)


def module_fault(hooked):
    layer = seqfuse.nn.SelfAttention(16, 2, parallel=SequenceParallel(), device=DEVICE)
    if hooked:
        layer.qkv.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"x must be \[B, \*grid, 16\]"):
        layer(ones(2, 3, 16 + dist.get_rank()))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_modules_fault_raises_on_all(hooked):
    on_ranks(2, module_fault, hooked)


def test_the_default_backend_is_back_after_overlapping_blocks_in_two_threads():
    default, first, second = selection.requested(), *map(seqfuse.use_backend, ("torch", "fused"))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(first.__enter__).result()
        with second:
            thread.submit(first.__exit__, None, None, None).result()
            assert selection.requested() == "fused"
    assert selection.requested() == default
