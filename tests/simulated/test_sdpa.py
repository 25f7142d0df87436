"""What goes to cuDNN and PyTorch's other CUDA kernels, which of them is chosen, and the copies."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.attention import sdpa_kernel

import seqfuse
from seqfuse.ops.backends import selection
from seqfuse.ops.backends.pytorch import sdpa
from tests.support import ranks
from tests.support.cases import Case, check_attention, check_block
from tests.support.gpu_stand_in import Gpu, simulated_gpu, without_gpu
from tests.support.ranks import on_ranks
from tests.support.sdpa_stand_in import CUDNN, EFFICIENT, FLASH, MATH
from tests.support.sharded import sharded

pytestmark = without_gpu
HALF = Case((9,), head_dim=8, dtype=torch.bfloat16)
NAMES = {CUDNN: "cudnn", FLASH: "flash", EFFICIENT: "efficient"}


def both_passes(name):
    return {name, f"{name}_backward"} if name else set()


@pytest.mark.parametrize("kernel", NAMES, ids=NAMES.values())
def test_every_layout_meets_the_kernels_contracts(kernel):
    with simulated_gpu() as gpu, sdpa_kernel(kernel):
        for layout in ("dense", "transposed", "offset", "padded", "stepped"):
            check_attention(replace(HALF, layout=layout, causal=layout == "padded"), "torch")
        check_attention(replace(HALF, key_grid=(32,), key_lengths=(32, 5)), "torch")
        check_block(replace(HALF, grid=(4, 5), window=(3, 2), norm=True), "torch")
        by_head = HALF.random(2, 2, 9, 8).transpose(1, 2)
        check_attention(HALF, "torch", q=by_head, k=by_head[:1].expand(2, -1, -1, -1))
    assert set(gpu.ran) == both_passes(NAMES[kernel])


@pytest.mark.parametrize(
    ("case", "cudnn_version", "allowed", "expected"),
    [
        (HALF, 91900, None, "cudnn"),
        (HALF, 91002, None, "flash"),  # wrong for lengths that 128 does not divide
        (HALF, 91900, [FLASH, CUDNN, MATH], "flash"),  # also the way to an activated FA3 or FA4
        (HALF, 91900, [EFFICIENT, CUDNN], "efficient"),
        (HALF, 91900, [MATH, CUDNN], None),
        (replace(HALF, key_heads=1), 91900, None, "cudnn"),
        (replace(HALF, key_grid=(5,), causal=True), 91002, None, "efficient"),
        (replace(HALF, dtype=torch.float32), 91900, None, "efficient"),
        (replace(HALF, dtype=torch.float32), 91900, [FLASH], None),
        (replace(HALF, head_dim=12), 91900, None, None),
    ],
)
def test_the_choice_is_pytorchs(case, cudnn_version, allowed, expected):
    order = sdpa_kernel(allowed, set_priority=True) if allowed else contextlib.nullcontext()
    with simulated_gpu(cudnn_version) as gpu, order:
        check_attention(case, "torch")
    assert set(gpu.ran) == both_passes(expected)


def one_head_in_each_chunk(kernel):
    """The second chunk's log-sum-exp is contiguous, and begins 9 floats into its buffer."""
    op = sharded(seqfuse.attention_block, seqfuse.SequenceParallel(strategy="heads", chunks=2))
    with simulated_gpu() as gpu, sdpa_kernel(torch.nn.attention.SDPBackend(kernel)):
        check_block(replace(HALF, samples=1, heads=4), "torch", op)
    return set(gpu.ran)


@pytest.mark.parametrize("kernel", NAMES, ids=NAMES.values())
def test_a_chunks_log_sum_exp_is_aligned(kernel):
    assert on_ranks(2, one_head_in_each_chunk, int(kernel)) == [both_passes(NAMES[kernel])] * 2


def without_aligning():
    with (
        mock.patch.object(sdpa, "_dense", torch.Tensor.contiguous),
        pytest.raises(AssertionError, match="misaligned address: 4 mod 16"),
    ):
        one_head_in_each_chunk(int(CUDNN))


def test_the_stand_in_notices_a_misaligned_log_sum_exp():
    on_ranks(2, without_aligning)
    ranks.close()  # a call failed halfway, so these ranks refuse all later ones


@contextlib.contextmanager
def copies_of(elements):
    """Yields a list that gets each op that copies that many elements."""
    found, compute = [], Gpu.compute

    def noting(gpu, op, args, kwargs):
        result = compute(gpu, op, args, kwargs)
        name = op.overloadpacket.__name__
        moves = name in ("copy_", "clone", "_to_copy", "contiguous", "reshape", "flatten", "to")
        moved = moves and (name == "copy_" or result.data_ptr() != args[0].data_ptr())
        if moved and result.numel() == elements:
            found.append(name)
        return result

    with simulated_gpu() as gpu, mock.patch.object(Gpu, "compute", noting):
        yield found
    assert "cudnn" in gpu.ran


def test_attention_on_a_packed_qkv_copies_nothing_around_cudnn():
    q, k, v = (t.requires_grad_() for t in HALF.random(2, 3, 4, 3, 2, 8).unbind(3))
    dout = torch.randn_like(q)
    with seqfuse.use_backend("torch"), copies_of(q.numel()) as copies:
        torch.autograd.grad(seqfuse.attention(q, k, v), (q, k, v), dout)
    assert copies == []


@pytest.mark.parametrize("training", [False, True])
def test_a_layer_copies_only_into_what_it_keeps_and_into_its_packed_gradient(training):
    tensors = {name: t.requires_grad_(training) for name, t in HALF.block().items()}
    with seqfuse.use_backend("torch"), copies_of(tensors["x"].numel()) as copies:
        y = seqfuse.attention_block(**tensors, num_heads=2)
        if training:
            torch.autograd.grad(y, list(tensors.values()), torch.ones_like(y))
    assert copies == ["copy_"] * 4 * training


def long_and_dense(strategy, dim):
    case = replace(HALF, grid=(2, 9, 8), samples=1, norm=True, rope="adjacent")
    op = sharded(seqfuse.attention_block, seqfuse.SequenceParallel(None, dim, strategy))
    with simulated_gpu() as gpu, mock.patch.object(selection, "LONG_GROUP", 128):
        check_block(case, "auto", op)
    return set(gpu.ran)


@pytest.mark.parametrize(("strategy", "dim"), [("heads", 2), ("ring", 3)])
def test_auto_gives_long_dense_shards_of_any_axis_to_cudnn(strategy, dim):
    for ran in on_ranks(2, long_and_dense, strategy, dim):
        assert ran >= both_passes("cudnn") | {"norm_rope_forward", "norm_rope_backward"}
        assert "streaming_forward" not in ran
