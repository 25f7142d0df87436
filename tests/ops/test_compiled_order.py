"""Compiled, every rank runs the same exchanges in the same order, whatever its shard's length."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import seqfuse
from seqfuse.comm import executor
from seqfuse.nn import ColumnParallelLinear, RowParallelLinear
from tests.support import DEVICE
from tests.support.ranks import on_ranks

# Inductor's decompositions and its partitioner, without the C++ compiler.
GRAPH_ONLY = "aot_eager_decomp_partition"
plain = functools.partial(checkpoint, use_reentrant=False)


def selective(function, *arguments):
    saved = [torch.ops.seqfuse.attention_block.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=contexts)


class Programs(torch.nn.Module):
    """Each takes a shard. On an empty one, `cat` and the backward of a norm ignore their input."""

    def __init__(self, sizes):
        super().__init__()
        self.sizes, options = sizes, {"parallel": seqfuse.SequenceParallel(), "device": DEVICE}
        self.layer, self.other, self.frozen = (
            seqfuse.nn.SelfAttention(8, 2, **options) for _ in range(3)
        )
        self.frozen.requires_grad_(False)
        self.multihead = seqfuse.nn.MultiheadAttention(8, 2, batch_first=True, **options)
        self.column = ColumnParallelLinear(8, 16, sequence_dim=1, device=DEVICE)
        self.row = RowParallelLinear(16, 8, sequence_dim=1, device=DEVICE)
        self.norm = torch.nn.LayerNorm(8, device=DEVICE)

    def mlp(self, x):
        return self.row(F.gelu(self.column(x, shard_sizes=self.sizes)), shard_sizes=self.sizes)

    def residual(self, x):
        return x + self.layer(x)

    def block(self, x):
        x = x + self.layer(self.norm(x))
        return self.norm(x + self.mlp(self.norm(x)))

    def split_to_gather(self, x):
        whole = seqfuse.gather(x, 1, sizes=self.sizes)
        return seqfuse.gather(
            self.block(seqfuse.split(whole, 1, sizes=self.sizes)), 1, None, self.sizes
        )

    def with_weights(self, x):
        return self.norm(x + self.multihead(x, x, x)[0])

    def branches(self, x):
        """Independent calls of one shape, so that a swap gives wrong numbers."""
        first, second = self.layer(x), self.other(x.sin())
        return second.cos(), torch.cat([first, x], 1)

    def checkpointed(self, x):
        return plain(self.block, plain(self.block, x))

    def selectively_checkpointed(self, x):
        return selective(self.block, x)

    def partly_checkpointed(self, x):
        x = x + plain(self.layer, x)
        return self.other(x.detach()) + self.norm(x)

    def frozen_in_a_checkpoint(self, x):
        return plain(lambda x: self.norm(self.frozen(x)), x.detach())


@contextlib.contextmanager
def schedules():
    """Yields a mock whose calls are the schedules that run."""
    with mock.patch.object(executor, "run", wraps=executor.run) as run:
        yield run


def like_eager(name, sizes, compiler, budget=1.0, training=True):
    """Returns how many schedules the compiled program ran."""
    torch.compiler.reset()
    programs = Programs(sizes)
    torch.manual_seed(dist.get_rank())
    x = torch.randn(2, sizes[dist.get_rank()], 8).to(DEVICE)
    eager, results = getattr(programs, name), []
    # A cached graph would not show what tracing does today.
    settings = {"activation_memory_budget": budget, "enable_autograd_cache": False}
    with torch._functorch.config.patch(settings), torch.set_grad_enabled(training):
        for variant in (eager, torch.compile(eager, fullgraph=True, backend=compiler)):
            programs.zero_grad()
            leaf = x.clone().requires_grad_(training)
            with schedules() as run:
                out = variant(leaf)
                if training:
                    parts = out if isinstance(out, tuple) else (out,)
                    sum((part * part.detach().cos()).sum() for part in parts).backward()
            results.append((out, leaf.grad, [p.grad for p in programs.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    return run.call_count


# Forward's schedules, then those that are computed again, then backward's.
SCHEDULES = {
    "block": 3 + 0 + 3,
    "split_to_gather": 3 + 0 + 3,
    "with_weights": 0,
    "branches": 2 + 0 + 2,
    "checkpointed": 6 + 6 + 6,
    "selectively_checkpointed": 3 + 2 + 3,
    "partly_checkpointed": 2 + 1 + 2,
    "frozen_in_a_checkpoint": 1,
}


@pytest.mark.more(except_for=2)
@pytest.mark.parametrize("name", SCHEDULES)
def test_an_empty_shard(name):
    assert on_ranks(2, like_eager, name, (6, 0), GRAPH_ONLY) == [SCHEDULES[name]] * 2


@pytest.mark.parametrize(
    ("name", "budget", "count"),
    [
        ("block", 0.0, 9),
        ("frozen_in_a_checkpoint", 0.0, 2),
        ("residual", 0.5, 2),
        ("block", 0.3, 6),
    ],
)
def test_a_memory_budget(name, budget, count):
    assert on_ranks(2, like_eager, name, (6, 0), GRAPH_ONLY, budget) == [count] * 2


@pytest.mark.more
def test_inductor_on_an_empty_shard():
    assert on_ranks(2, like_eager, "branches", (6, 0), "inductor", 1.0, False) == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(6, 0), (1, 40)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_training_under_inductor(name, sizes):
    assert on_ranks(2, like_eager, name, sizes, "inductor") == [SCHEDULES[name]] * 2
