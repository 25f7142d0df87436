"""The sparse walks against float64, compiled as for a GPU and executed by `tests/ptxrun`."""

import torch

import seqfuse
from tests import ptxrun
from tests.support.cases import Case
from tests.support.pattern_calls import PatternCall

BF16 = torch.bfloat16
STREAMING = {"streaming_forward", "streaming_dq", "streaming_dkdv"}
BIAS_GRADIENTS = {"sparse_bias_gradient", "relative_gradient"}


def executed(call, backend="triton", block=False):
    with ptxrun.compiled() as runs:
        call.check(backend, block)
    return {run.kernel for run in runs}


def test_a_neighborhood_with_padded_text():
    """Full blocks, blocks with a test per pair, blocks with gaps, and the global tokens'."""
    options = {"pattern": seqfuse.Neighborhood((-1, 17), (1, 2)), "grid": (8, 31)}
    case, mask = Case((255,), 1, 1, 128, BF16), torch.arange(255) < 252
    assert executed(PatternCall(case, options, {"bias": mask}, (0, 7))) >= STREAMING


def test_listed_tiles_of_grouped_heads():
    indices, counts = torch.rand(1, 2, 4, 4).argsort(), torch.tensor([[[4, 0, 1, 2], [1, 3, 4, 0]]])
    options = {"pattern": seqfuse.BlockSparse(indices, (8, 8), counts)}
    assert (
        executed(PatternCall(Case((16, 13), 1, 2, 64, BF16, key_heads=1), options, {})) >= STREAMING
    )


def test_packed_and_causal():
    case = Case((290,), 1, 1, 72, torch.float16, causal=True)
    assert (
        executed(PatternCall(case, {"pattern": seqfuse.Packed([5, 0, 215, 70])}, {})) >= STREAMING
    )


def test_the_gradients_of_both_biases():
    case = Case((10, 15), 1, 1, 64, BF16)
    tensors = {"relative_bias": case.random(1, 5, 9), "bias": case.random(150)}
    kernels = executed(PatternCall(case, {"pattern": seqfuse.Sliding(3, 4)}, tensors))
    assert kernels >= STREAMING | BIAS_GRADIENTS


def test_swin_in_one_launch():
    case = Case((9, 12), 1, 2, 32, BF16)
    options, table = {"window": (7, 7), "shift": (4, 4)}, case.random(2, 13, 13)
    kernels = executed(PatternCall(case, options, {"relative_bias": table}), "fused", block=True)
    assert kernels >= {"block_forward", "relative_gradient"}
