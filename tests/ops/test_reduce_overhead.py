"""What `torch.compile(mode="reduce-overhead")` may record in a CUDA graph, by Inductor's test."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.utils import is_cudagraph_unsafe_fx_node

import seqfuse
from seqfuse.layout.groups import token_groups
from seqfuse.layout.patterns import Walk
from seqfuse.layout.shards import Grid
from seqfuse.layout.spec import Spec
from seqfuse.ops.backends.flash import varlen
from tests.support.ranks import on_ranks


def recordable_in(graph):
    ours = [node for node in graph.nodes if str(node.target).startswith("seqfuse.")]
    return [not is_cudagraph_unsafe_fx_node(node) for node in ours]


def both_ops(device, **options):
    layer = seqfuse.nn.SelfAttention(8, 2, parallel=options.get("parallel"), device=device)
    shared = {name: value for name, value in options.items() if name != "parallel"}

    def model(x):
        q = layer(x, **shared).unflatten(-1, (2, 4))
        return seqfuse.attention(q, q, q, **options)

    return model


def compiled(function, found):
    """`found` gets, for each of our ops in forward and backward, whether it would be recorded."""

    def compiler(module, inputs):
        found.extend(recordable_in(module.graph))
        return make_boxed_func(module)

    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))


def recordable(device, **options):
    found = []
    compiled(both_ops(device, **options), found)(
        torch.ones(2, 3, 8, device=device)
    ).sum().backward()
    return found


@pytest.mark.parametrize(
    ("lengths", "backend", "expected"),
    [
        (None, "auto", True),
        (torch.empty(2, dtype=torch.int64, device="meta"), "auto", True),
        (torch.empty(2, dtype=torch.int64, device="meta"), "flash", False),
        (torch.tensor([3, 1]), "auto", False),
        ([3, 1], "auto", False),
    ],
    ids=["no lengths", "on the device", "flash", "on the CPU", "a list"],
)
def test_a_call_is_recorded_unless_the_host_reads_its_lengths(lengths, backend, expected):
    with seqfuse.use_backend(backend):
        assert recordable("meta", key_lengths=lengths) == [expected] * 4


def sharded_calls(sizes):
    return recordable("cpu", parallel=seqfuse.SequenceParallel(), shard_sizes=sizes)


@pytest.mark.parametrize("sizes", [None, (3, 3)])
def test_a_sharded_call_is_not_recorded(sizes):
    assert on_ranks(2, sharded_calls, sizes) == [[False] * 4] * 2


def test_compiled_code_follows_and_checks_lengths_on_the_cpu():
    lengths, x = torch.tensor([3, 1]), torch.randn(2, 3, 8)
    model = both_ops("cpu", key_lengths=lengths)
    fast = compiled(model, [])
    for length in (1, 2):
        lengths[1] = length
        torch.testing.assert_close(fast(x), model(x))
    lengths[1] = 4
    with pytest.raises(ValueError, match="key_lengths must lie between 0 and the 3 keys"):
        fast(x)


def test_a_program_from_before_the_tag_is_not_recorded():
    program = torch.export.load(Path(__file__).parents[1] / "stored/0f1cd26/program.pt2")
    assert recordable_in(program.graph) == [False] * 3


def test_the_cached_tables_of_flash_are_made_outside_the_graph_pool():
    q, made = torch.empty(2, 35, 1, 8), []
    groups = token_groups(Grid((5, 7)), (2, 3), None, q.device)

    def lasting(table, device):
        made.append(table.int())
        return made[-1]

    with mock.patch.object(varlen, "lasting", lasting):
        (batch,) = varlen.plan(Spec(Walk(groups, groups), 1.0, frozenset()), q, q, 97).batches
    tables = [t for side in (batch.queries, batch.keys) for t in (side.offsets, *side.index)]
    assert set(map(id, tables)) == set(map(id, made))
