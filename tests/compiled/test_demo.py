"""The demo's sharded training step as GPUs run it, against one device.

Kernels are compiled for sm_90 and emulated, `auto` follows its GPU rules, and the two streams and
NCCL are simulated streams. It trains in bfloat16 under autocast.
"""

import copy
from dataclasses import replace

import pytest
import torch

import seqfuse
from examples import video_block as demo
from seqfuse.tools.accuracy import worst_error
from tests import ptxrun
from tests.support.gpu_stand_in import simulated_gpu
from tests.support.ranks import on_ranks

SIZES = [6, 5]


def results(block, output):
    return {"output": output.detach()} | {name: p.grad for name, p in block.named_parameters()}


def on_one_device(block, video, text, dtype):
    """On the `torch` backend: in float64, or under autocast."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    block, video, text = copy.deepcopy(block).to(wide), video.to(wide), text.to(wide)
    with seqfuse.use_backend("torch"), torch.autocast("cpu", torch.bfloat16, dtype != wide):
        output = block(video, text)
    demo.loss_of(output, video, text).backward()
    return results(block, output)


def step(strategy):
    size = demo.ON_CPUS
    single = demo.VideoBlock(size)
    video, text = torch.randn(1, *size.grid, size.dim), torch.randn(1, demo.TEXT_LENGTH, size.dim)
    block = demo.shard(single)
    block.spatial.parallel = replace(block.spatial.parallel, strategy=strategy)
    with ptxrun.compiled(90) as runs, simulated_gpu() as gpu:
        got = results(block, demo.sharded_step(block, video, text, SIZES, torch.bfloat16))
    assert len(runs) == gpu.ran.total()
    assert gpu.syncs == []

    plain, truth = (on_one_device(single, video, text, t) for t in (torch.bfloat16, torch.float64))
    return worst_error(got, plain, truth, torch.bfloat16), set(gpu.ran), len(gpu.used)


@pytest.mark.xdist_group("demo")
@pytest.mark.parametrize("strategy", ["auto", "heads"])  # of the spatial layer; `auto` is `windows`
def test_a_sharded_training_step_matches_one_device(strategy):
    found = on_ranks(2, step, strategy)
    assert max(streams for *_, streams in found) == 2
    for error, kernels, _ in found:
        assert error.share <= 1, error
        assert kernels >= {"short_backward", "streaming_forward", "streaming_dq", "streaming_dkdv"}
