"""The rest of what only a GPU reaches: `auto`'s rules, masks on the device, and the commands."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import seqfuse
from seqfuse.__main__ import main
from seqfuse.kernels.runtime.estimate import Work, one_launch_is_ahead
from seqfuse.lazy import context
from seqfuse.ops.backends import selection
from seqfuse.tools import check, tuning
from tests.support import flash_stand_in
from tests.support.cases import Case, check_attention
from tests.support.gpu_stand_in import GPU, H100, simulated_gpu, without_gpu

pytestmark = without_gpu
LONG = Case((130,), samples=1, heads=1, head_dim=8, dtype=torch.float16)


@pytest.mark.parametrize(
    ("case", "longest_short", "kernel"),
    [
        (replace(LONG, grid=(9,)), 128, "short_forward"),
        (LONG, 256, "streaming_forward"),
        (LONG, 128, "cudnn"),
        (replace(LONG, dtype=torch.float32), 256, "efficient"),
        (replace(LONG, key_lengths=(70,)), 128, "streaming_forward"),
        (replace(LONG, grid=(130, 2), window=(-1, 1)), 128, "streaming_forward"),
        (replace(LONG, head_dim=12), 128, "streaming_forward"),
    ],
    ids=["short", "medium", "long", "float32", "masked", "through a table", "odd head"],
)
def test_what_auto_picks(case, longest_short, kernel):
    tensors, options = case.qkv(), case.options()
    with simulated_gpu() as gpu, mock.patch.object(selection, "LONG_GROUP", longest_short):
        out = seqfuse.attention(**tensors, **options)
    assert list(gpu.ran) == [kernel]
    expected = seqfuse.attention(**tensors, **options)
    torch.testing.assert_close(out, expected, rtol=0, atol=2 * torch.finfo(torch.half).eps)


@pytest.mark.parametrize(
    ("changes", "major", "kernel"),
    [
        ({}, 9, "block_forward"),
        ({}, 10, "short_forward"),
        ({"dtype": torch.float32}, 9, "short_forward"),
        ({"head_dim": 128}, 9, "short_forward"),
    ],
    ids=["H100", "not modelled", "float32", "large head"],
)
def test_what_auto_picks_for_a_layer(changes, major, kernel):
    case = replace(LONG, **{"grid": (9, 2), "window": (-1, 1)} | changes)
    with mock.patch.object(H100, "major", major), simulated_gpu() as gpu:
        seqfuse.attention_block(**case.block(), **case.options(), num_heads=1)
    assert list(gpu.ran) == [kernel]


@pytest.mark.parametrize(
    ("groups", "length", "ahead"),
    [(3600, 16, True), (675, 64, True), (256, 16, False), (1000, 65, False), (12, 3600, False)],
    ids=["temporal", "windows", "most processors idle", "tiles half empty", "long"],
)
def test_where_one_launch_is_ahead(groups, length, ahead):
    for training in (False, True):
        work = Work(groups * length, groups, length, 16, 72, 1152, 1152, training)
        assert one_launch_is_ahead(work, H100.multi_processor_count) == ahead


def test_a_gpu_before_ampere_gets_pytorchs_kernels():
    with mock.patch.object(H100, "major", 7), simulated_gpu() as gpu:
        check_attention(replace(LONG, grid=(9,), dtype=torch.float32), "auto")
        with pytest.raises(RuntimeError, match=r"compute capability 8\.0"):
            check_attention(LONG, "triton")
    assert set(gpu.ran) == {"efficient", "efficient_backward"}


@pytest.mark.parametrize("backend", ["torch", "triton", "flash"])
def test_lengths_on_the_gpu_are_read_back_only_by_flash(backend):
    case = replace(LONG, grid=(9,), samples=2, key_lengths=torch.tensor([9, 4]))
    with flash_stand_in.installed(), simulated_gpu() as gpu:
        check_attention(case, backend)
    assert bool(gpu.syncs) == (backend == "flash")


def test_the_tables_of_flash_are_copied_once():
    case = replace(LONG, grid=(5, 3), window=(2, 2))
    with flash_stand_in.installed(), simulated_gpu() as gpu:
        check_attention(case, "flash")
        gpu.syncs.clear()
        check_attention(case, "flash")
    assert gpu.syncs == []


def test_masked_weights_stay_float32_under_autocast():
    """As CUDA's softmax does, in `nn.MultiheadAttention`."""
    layer, x = seqfuse.nn.MultiheadAttention(16, 2), torch.randn(3, 1, 16)
    with simulated_gpu(), torch.autocast("cuda", torch.bfloat16):
        out, weights = layer(x, x, x, attn_mask=torch.zeros(3, 3))
    assert (out.dtype, weights.dtype) == (torch.bfloat16, torch.float32)


def test_lazy_construction_notes_the_current_gpu():
    with simulated_gpu():
        assert context._device(torch.device("cuda"), []) == GPU


def test_check_names_the_gpu_and_passes(capsys):
    with (
        simulated_gpu() as gpu,
        mock.patch.object(selection, "NAMES", ("torch",)),
        mock.patch.multiple(check, HEAD_DIM=8, cases=lambda on_gpu: [check.Case("dense", (9,))]),
        mock.patch("torch.backends.cudnn.version", return_value=91900),
    ):
        assert check.run(torch.bfloat16)
    assert "Simulated H100 (sm_90)" in capsys.readouterr().out and "cudnn_backward" in gpu.ran


def test_tune_builds_its_layer_on_the_gpu():
    found = []
    with (
        simulated_gpu(),
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch.object(seqfuse, "tune", lambda step: found.extend(tuning.replicas_of(step))),
    ):
        assert main(["tune", "--grid", "4,2", "--window=-1,1", "--dim", "16", "--heads", "1"]) == 0
    assert [(each.layer.training, each.layer.transforms) for each in found] == [(True, True)]
