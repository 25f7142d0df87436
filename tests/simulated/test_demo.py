"""The demo's loop as it runs on GPUs, on interpreted kernels and a few tokens."""

from examples import video_block as demo
from seqfuse.kernels.runtime.launch import recording
from tests.support.gpu_stand_in import GPU, simulated_gpu, without_gpu
from tests.support.ranks import on_ranks


def two_steps():
    with simulated_gpu() as gpu, recording() as launches:
        passed = demo.train(demo.Size((2, 3, 2), 64, 4, (4, 6, 6)), GPU, launches, steps=2)
    return passed, "short_backward" in gpu.ran


@without_gpu
def test_auto_trains_in_bfloat16_and_matches_one_device():
    assert on_ranks(2, two_steps) == [(True, True)] * 2
