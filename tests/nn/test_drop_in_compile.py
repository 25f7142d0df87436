"""`MultiheadAttention`, converted models and SDPA under `torch.compile` and `torch.export`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import seqfuse
from seqfuse.nn import MultiheadAttention
from tests.support import DEVICE
from tests.support.compare import evaluate
from tests.support.ranks import on_ranks


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def random(*shape):
    return torch.randn(shape).to(DEVICE)


class Layers(nn.Module):
    """Every path: fused, with appended keys, and with weights."""

    def __init__(self, parallel=None):
        super().__init__()
        options = {"device": DEVICE, "parallel": parallel}
        self.packed = MultiheadAttention(16, 4, **options)
        self.cross = MultiheadAttention(16, 4, add_bias_kv=True, kdim=6, vdim=6, **options)

    def forward(self, x, memory, mask, padding):
        x = self.packed(x, x, x, need_weights=False, is_causal=True)[0]
        x = self.cross(x, memory, memory, padding, False, mask)[0]
        x = self.cross(x, memory, memory, padding, False, is_causal=True)[0]
        x, crossed = self.cross(x, memory, memory, padding, attn_mask=mask)
        x, causal = self.packed(x, x, x, average_attn_weights=False, is_causal=True)
        return x, crossed, causal


def layer_inputs(length, parallel=None):
    """Rank r has 9r more queries than rank 0, and 13r more keys."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if parallel else (0, 1)
    queries = [length + 9 * r for r in range(ranks)]
    keys = [length + 2 + 13 * r for r in range(ranks)]
    masks = {"mask": random(sum(queries), sum(keys)), "padding": random(2, sum(keys)) > 1}
    x, memory = random(sum(queries), 2, 16), random(sum(keys), 2, 6)
    return {"x": x.split(queries)[rank].clone(), "memory": memory.split(keys)[rank].clone()} | masks


def one_graph(function, inputs, compiler="aot_eager"):
    torch.compiler.reset()
    counter, counts = CompileCounterWithBackend(compiler), []
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for tensors in inputs:
        results = evaluate(compiled, tensors), evaluate(function, tensors)
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
        counts.append(counter.frame_count)
    assert counts == counts[:1] * len(inputs)  # the first call may trace twice, to fix a float


def layers_compile(parallel, compiler="aot_eager"):
    one_graph(Layers(parallel), [layer_inputs(n, parallel) for n in (5, 8, 11)], compiler)


@pytest.mark.slow
def test_one_graph_for_all_lengths():
    layers_compile(None)


@pytest.mark.slow
def test_one_graph_for_all_lengths_of_uneven_shards():
    on_ranks(2, layers_compile, seqfuse.SequenceParallel())


@pytest.mark.slow
def test_every_path_under_inductor():
    layers_compile(None, "inductor")
    on_ranks(2, layers_compile, seqfuse.SequenceParallel(), "inductor")


def sdpa(q, k, v, mask):
    return seqfuse.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def sdpa_inputs(n):
    tensors = {"q": random(2, 3, 4, n, 8), "k": random(3, 2, n + 2, 8), "v": random(2, n + 2, 6)}
    return tensors | {"mask": random(2, 1, 1, n, n + 2)}


@pytest.mark.more
def test_sdpa_has_one_graph_for_all_lengths():
    one_graph(sdpa, [sdpa_inputs(n) for n in (5, 9, 12)])


def transformer_compiles(parallel, compiler, backend):
    model = nn.Transformer(16, 2, 1, 1, 24, 0.0, batch_first=True, device=DEVICE)
    seqfuse.convert(model, parallel)

    def run(source, target, padding):
        return model(source, target, src_key_padding_mask=padding, tgt_is_causal=True)

    ranks = dist.get_world_size() if parallel else 1
    inputs = [
        {"source": random(3, n, 16), "target": random(3, n + 1, 16)}
        | {"padding": random(3, n * ranks) > 1}
        for n in (5, 9)
    ]
    with seqfuse.use_backend(backend):
        one_graph(run, inputs, compiler)


@pytest.mark.slow
def test_a_converted_transformer_under_inductor():
    transformer_compiles(None, "inductor", "torch")


@pytest.mark.slow
def test_a_converted_transformer_on_shards():
    on_ranks(2, transformer_compiles, seqfuse.SequenceParallel(), "aot_eager", "fused")


def test_a_compiled_encoder_in_inference(launches):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True, device=DEVICE)
    stock, x = nn.TransformerEncoder(layer, 2).eval(), random(2, 5, 16)
    model = torch.compile(
        seqfuse.convert(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager"
    )
    with torch.no_grad(), seqfuse.use_backend("fused"):
        torch.testing.assert_close(model(x), stock(x))
    assert launches == ["block_forward"] * 2


def test_autocast_checkpointing_and_dropout_together():
    layer, tensors = MultiheadAttention(16, 2, 0.3, device=DEVICE), {"x": random(5, 2, 16)}

    def twice(x):
        x = layer(x, x, x, need_weights=False)[0]
        return layer(x, x.float(), x, need_weights=False)[0]

    def run(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(twice, x, use_reentrant=False)

    results = []
    for function in (run, torch.compile(run, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(evaluate(function, tensors))
    torch.testing.assert_close(*results)


def export_on_shards():
    parallel = seqfuse.SequenceParallel()
    model, tensors = Layers(parallel), layer_inputs(5, parallel)
    program = torch.export.export(model, (), tensors)
    torch.testing.assert_close(evaluate(program.module(), tensors), evaluate(model, tensors))


def test_export_on_shards():
    on_ranks(2, export_on_shards)


class Sdpa(nn.Module):
    def forward(self, q, k, v, mask):
        return sdpa(q, k, v, mask)


def test_export_with_dynamic_lengths_then_backward():
    free = torch.export.Dim.DYNAMIC
    axes = {"x": [0], "memory": [0], "mask": [0, 1], "padding": [1]}
    sdpa_axes = {"q": [3], "k": [2], "v": [1], "mask": [3, 4]}
    for model, inputs, lengths in (
        (Layers(), layer_inputs, axes),
        (Sdpa(), sdpa_inputs, sdpa_axes),
    ):
        shapes = {name: dict.fromkeys(dims, free) for name, dims in lengths.items()}
        program = torch.export.export(model, (), inputs(5), dynamic_shapes=shapes)
        assert "seqfuse.attention" in str(program.graph)
        tensors = inputs(9)
        torch.testing.assert_close(evaluate(program.module(), tensors), evaluate(model, tensors))


def opcheck():
    x, mask = random(2, 3, 4), random(6, 6)
    arguments = x, x, mask, None, 2, True, "need_weights", [1], ""
    torch.library.opcheck(torch.ops.seqfuse.shard_lengths, arguments)
    leaves = random(2, 3).requires_grad_(), random(4, 5).T.requires_grad_()
    torch.library.opcheck(torch.ops.seqfuse.together, leaves)


def test_opcheck():
    on_ranks(2, opcheck)
