"""A repeated call on one device can be recorded in a CUDA graph.

That needs it to read nothing back from the device, and to copy nothing to it. Meta tensors hold
no values, so running on them shows both without a GPU.
"""

import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqfuse
from bench.launches import real_ops_on_meta
from seqfuse.kernels.runtime import launch
from seqfuse.layout import cache, spec
from tests.support import BACKENDS, DEVICE, ON_GPU
from tests.support.compare import evaluate


class Layers(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        options = {"device": device, "dtype": torch.half}
        self.windows = seqfuse.nn.SelfAttention(32, 2, window=(3, 2), qk_norm=True, **options)
        self.dense = seqfuse.nn.SelfAttention(32, 2, **options)
        self.cross = seqfuse.nn.CrossAttention(32, 2, **options)
        self.rope = seqfuse.Rope.axial((13, 11), (8, 0), device=device)
        self.text = torch.randn(1, 7, 32, **options)
        self.lengths = torch.tensor([5, 2], device=device)

    def forward(self, x):
        x = self.dense(self.windows(x, rope=self.rope), key_lengths=self.lengths)
        x = self.cross(self.cross(x, self.text, self.lengths), self.text, [3, 4])
        return torch.autograd.grad(x.sum(), self.windows.qkv.weight)[0]


class Transfers(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [
            t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor) and t.dim()
        ]
        assert len({t.device for t in tensors}) < 2, op
        return result


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_repeated_call_moves_nothing_between_host_and_device(backend):
    layers, x = Layers("meta"), torch.empty(2, 13, 11, 32, dtype=torch.half, device="meta")
    with (
        seqfuse.use_backend(backend),
        real_ops_on_meta(),
        mock.patch.object(launch.Launcher, "run"),
    ):
        layers(x)
        with Transfers(), mock.patch.object(spec, "capturing", return_value=True):
            assert layers(x).shape == (96, 32)
        with Transfers(), pytest.raises(AssertionError, match="copy"):
            layers(x)  # outside a recording, a list of lengths is copied


def test_a_table_that_a_graph_reads_outlives_its_eviction():
    tables = cache.Cache(limit=0)
    table = tables.get("a", lambda: torch.zeros(4))
    with mock.patch.object(cache, "capturing", return_value=True):
        tables.get("a", lambda: None)
    alive = weakref.ref(table)
    del table
    tables.get("b", lambda: torch.zeros(4))
    assert alive() is not None


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("packed", [False, True])
def test_lengths_that_stay_on_the_device_give_the_same_numbers(packed, backend):
    layer = seqfuse.nn.CrossAttention(16, 2, dropout=0.2, device=DEVICE)
    context = torch.randn(1, 8, 16) if packed else torch.randn(3, 6, 16)
    tensors = {"x": torch.randn(3, 4, 16).to(DEVICE), "context": context.to(DEVICE)}
    real = spec.KeyRanges.of

    def run(**given):
        torch.manual_seed(1)
        return layer(**given, lengths=[3, 0, 5])

    with seqfuse.use_backend(backend):
        expected = evaluate(run, tensors)
        with mock.patch.object(spec.KeyRanges, "of", lambda *a: replace(real(*a), known=None)):
            torch.testing.assert_close(evaluate(run, tensors), expected)


@pytest.mark.skipif(not ON_GPU, reason="records a real CUDA graph")
@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
def test_a_replayed_graph_follows_its_input(backend):
    layers, x = Layers(DEVICE), torch.randn(2, 13, 11, 32, dtype=torch.half, device=DEVICE)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with seqfuse.use_backend(backend), torch.cuda.stream(stream):
        layers(x)
        with torch.cuda.graph(graph, stream=stream):
            replayed = layers(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(replayed, layers(x), rtol=0.01, atol=0.01)
