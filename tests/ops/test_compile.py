"""The ops and modules under `torch.compile`, `torch.export` and `opcheck`."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.compat import opensora
from tests.support import DEVICE
from tests.support.cases import Case
from tests.support.compare import evaluate
from tests.support.ranks import on_ranks


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def assert_compiles(function, tensors, compiler="aot_eager", fullgraph=True):
    results = []
    for variant in (function, torch.compile(function, fullgraph=fullgraph, backend=compiler)):
        torch.manual_seed(2)
        results.append(evaluate(variant, tensors))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


class Layers(torch.nn.Module):
    def __init__(self, parallel=None):
        super().__init__()
        options = {"qk_norm": True, "parallel": parallel, "device": DEVICE}
        self.windows = seqfuse.nn.SelfAttention(16, 4, window=(3, 2), shift=(1, 0), **options)
        self.hooked = seqfuse.nn.SelfAttention(16, 4, causal=True, **options)
        self.hooked.qkv.register_forward_hook(lambda module, args, out: out * 2)
        self.cross = seqfuse.nn.CrossAttention(16, 4, device=DEVICE)

    def forward(self, x, text, sizes=None):
        rope = seqfuse.Rope.axial((1, x.shape[2]), (0, 4), device=x.device)
        x = x + self.windows(x, rope=rope, shard_sizes=sizes)
        return self.cross(self.hooked(x, shard_sizes=sizes), text, [2, text.shape[1] - 2])


def layer_inputs(length):
    return {"x": torch.randn(2, length, 5, 16).to(DEVICE), "text": torch.randn(1, 7, 16).to(DEVICE)}


@pytest.mark.slow(except_for=1)
@pytest.mark.more
@pytest.mark.parametrize(("backend", "compiler"), [("torch", "inductor"), ("fused", "aot_eager")])
def test_modules(backend, compiler):
    with seqfuse.use_backend(backend):
        assert_compiles(Layers(), layer_inputs(4), compiler)


def test_attention_with_every_option():
    case = Case((6,), heads=4, key_heads=2, rope="halves", key_lengths=(6, 2), layout="transposed")
    options = case.options() | {"return_lse": True, "dropout_p": 0.2}
    tensors = case.qkv() | {"bias": case.random(6, 6)}
    assert_compiles(lambda **t: seqfuse.attention(**t, **options), tensors)


def one_graph_for_all_lengths(parallel, tell, fullgraph=True):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    counter, layers = CompileCounterWithBackend("aot_eager"), Layers(parallel)
    compiled = torch.compile(layers, fullgraph=fullgraph, dynamic=True, backend=counter)
    counts = []
    for length in (8, 11, 19):
        sizes = (length, length + 4) if tell else None
        tensors = layer_inputs(length + (4 * dist.get_rank() if parallel else 0)) | {"sizes": sizes}
        torch.testing.assert_close(evaluate(compiled, tensors), evaluate(layers, tensors))
        counts.append(counter.frame_count)
    assert counts == counts[:1] * 3  # the first call may trace twice, to fix a float's value
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.more
def test_one_graph_for_all_lengths():
    one_graph_for_all_lengths(None, False)


@pytest.mark.slow(except_for=2)
@pytest.mark.more
@pytest.mark.parametrize(
    ("strategy", "tell", "fullgraph"),
    [("auto", False, False), ("heads", True, True), ("ring", True, True)],
)
def test_one_graph_for_all_lengths_of_shards(strategy, tell, fullgraph):
    parallel = seqfuse.SequenceParallel(strategy=strategy, chunks=2)
    on_ranks(2, one_graph_for_all_lengths, parallel, tell, fullgraph)


def replicated_tokens(strategy):
    torch.compiler.reset()
    parallel, sizes = seqfuse.SequenceParallel(strategy=strategy), (3, 0, 1, 2)
    layer = seqfuse.nn.SelfAttention(8, 2, dropout=0.2, parallel=parallel, device=DEVICE)
    x = Case(()).random(2, 2 + sizes[dist.get_rank()] + 1, 8)
    assert_compiles(lambda x: layer(x, shard_sizes=sizes, replicated=(2, 1)), {"x": x})


@pytest.mark.more
@pytest.mark.parametrize("strategy", ["windows", "heads2xring2"])
def test_replicated_tokens(strategy):
    on_ranks(4, replicated_tokens, strategy)


def split_attend_gather():
    torch.compiler.reset()
    layers, group = Layers(seqfuse.SequenceParallel(chunks=2)), dist.group.WORLD

    def model(x, text):
        return seqfuse.gather(layers(seqfuse.split(x, 1, group), text), 1, group, sizes=(3, 2))

    assert_compiles(model, layer_inputs(5), "inductor")
    gather = torch.compile(lambda x: seqfuse.gather(x, 0), fullgraph=True, backend="aot_eager")
    assert gather(torch.ones(2, device=DEVICE)).shape == (4,)
    with pytest.raises(ValueError, match="ranks disagree on the shape of the shards"):
        gather(torch.ones(2 + dist.get_rank(), device=DEVICE))


@pytest.mark.slow
def test_split_attend_gather():
    on_ranks(2, split_attend_gather)


def open_sora(parallel):
    torch.compiler.reset()
    group = dist.group.WORLD if parallel else None
    opensora.set_sequence_parallel_group(group)
    options = {"qk_norm": True, "rope": opensora.RotaryEmbedding(4).rotate_queries_or_keys}
    spatial = opensora.SeqParallelAttention(24, 2, **options).to(DEVICE)
    temporal = opensora.SeqParallelAttention(24, 2, kernel_size=(2, 2, -1), **options).to(DEVICE)
    cross = opensora.SeqParallelMultiHeadCrossAttention(24, 2).to(DEVICE)

    def model(x, cond):
        x = opensora.split_forward_gather_backward(x, group, 1, "down") if parallel else x
        y = spatial(temporal(x, 1.5).flatten(1, 3), 1.5, x.shape[1], x.shape[2])
        y = cross(y, cond, [2, 3])
        return opensora.gather_forward_split_backward(y, group, 1, "up") if parallel else y

    case = Case(())
    assert_compiles(model, {"x": case.random(2, 6, 3, 2, 24), "cond": case.random(1, 5, 24)})


@pytest.mark.more
def test_open_sora():
    open_sora(False)
    on_ranks(2, open_sora, True)


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("kind", ["open-sora", "multihead"])
def test_a_child_may_break_the_graph(kind):
    x = Case(()).random(2, 4, 8)
    if kind == "open-sora":
        layer = opensora.Attention(8, 2, rope=opensora.RotaryEmbedding(4).rotate_queries_or_keys)
        child, call = layer.proj, layer
    else:
        layer = seqfuse.nn.MultiheadAttention(8, 2, batch_first=True)
        mask = torch.ones(4, 4, dtype=torch.bool, device=DEVICE).triu(1)
        child = layer.out_proj

        def call(x):
            return layer(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)[0]

    layer.to(DEVICE)
    child.register_forward_hook(torch.compiler.disable(lambda module, args, out: out * 2))
    assert_compiles(call, {"x": x}, fullgraph=False)


def test_export_then_backward():
    layers, tensors = Layers(), layer_inputs(4)
    with torch.no_grad():
        program = torch.export.export(layers, (), tensors)
    assert "seqfuse.attention_block" in str(program.graph)
    torch.testing.assert_close(evaluate(program.module(), tensors), evaluate(layers, tensors))


def test_meta_tensors():
    with torch.device("meta"):
        layer, x = seqfuse.nn.SelfAttention(16, 2, window=(2, 2)), torch.empty(2, 4, 5, 16)
    layer(x).sum().backward()
    assert layer.qkv.weight.grad.shape == (48, 16)


def opcheck(parallel, sizes):
    case, calls = (
        Case(
            (3, 4), heads=3, norm=True, rope="adjacent", rope_shape=(4, 1, 8), layout="transposed"
        ),
        [],
    )
    options = case.options() | {"parallel": parallel, "shard_sizes": sizes}

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "seqfuse":
                detached = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
                calls.append((op, detached if "backward" in str(op) else args))
            return op(*args, **(kwargs or {}))

    with Noting():
        evaluate(lambda **t: seqfuse.attention(**t, **options, return_lse=True), case.qkv())
        evaluate(lambda **t: seqfuse.attention_block(**t, **options, num_heads=3), case.block())
    assert len(calls) == 4
    for op, arguments in calls:
        torch.library.opcheck(op, arguments)
    if parallel:
        x = case.random(4, 3).requires_grad_()
        torch.library.opcheck(torch.ops.seqfuse.all_to_all, (x, [2, 2], [2, 2], "", False))


def test_opcheck():
    opcheck(None, None)


@pytest.mark.more
@pytest.mark.parametrize(("strategy", "sizes"), [("auto", None), ("heads", (3, 3))])
def test_opcheck_on_shards(strategy, sizes):
    on_ranks(2, opcheck, seqfuse.SequenceParallel(strategy=strategy), sizes)


@pytest.mark.parametrize("attend", [seqfuse.attention, seqfuse.scaled_dot_product_attention])
def test_a_new_scale_is_no_new_graph(attend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def call(q, scale):
        return attend(q, q, q, scale=scale)

    compiled = torch.compile(call, fullgraph=True, backend=counter)
    q = torch.randn(2, 5, 2, 8, device=DEVICE, requires_grad=True)
    for scale in (0.1, 0.2, 0.3, -0.5, 0.7):
        outputs = compiled(q, scale), call(q, scale)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), q)) for y in outputs))
    assert counter.frame_count == 2  # the first value, and all others


def test_two_checkpoints_may_read_the_same_floats():
    """With `dynamic=True`, defaults such as `dropout_p` and attributes such as `eps` are inputs."""
    layer = seqfuse.nn.SelfAttention(8, 2, qk_norm=True, softcap=5.0, device=DEVICE)

    def stage(x):
        x = seqfuse.scaled_dot_product_attention(*[layer(x)] * 3)[:, :, None]
        return seqfuse.attention(x, x, x, rope=seqfuse.Rope.sequence(5, 8, device=DEVICE))[:, :, 0]

    def model(x):
        return checkpoint(stage, checkpoint(stage, x, use_reentrant=False), use_reentrant=False)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    x = torch.randn(2, 5, 8, device=DEVICE)
    torch.testing.assert_close(compiled(x), model(x))


def test_a_backend_is_chosen_inside_a_graph():
    def call(q):
        with seqfuse.use_backend("torch"):
            return seqfuse.attention(q, q, q)

    q = torch.randn(2, 5, 2, 8, device=DEVICE)
    with seqfuse.use_backend("fused"):
        assert torch.equal(torch.compile(call, fullgraph=True, backend="eager")(q), call(q))
