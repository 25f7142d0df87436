"""What one seed stands for: a network, its shards, and the way in which it is called."""

import contextlib
import functools
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import seqfuse
from tests.differential import layers
from tests.differential.layers import SAMPLES, TEXT, WIDTH, Layout
from tests.support import DEVICE

# "graphs" is Inductor's decompositions and partitioner without its code, and so is far quicker.
RUNNERS = ("eager", "export", "graphs", "dynamic graphs", "inductor", "dynamic inductor")
ATTENTION = layers.SelfAttention, layers.SelfAttention, layers.GroupedAttention
OTHERS = layers.TextAttention, layers.FeedForward, layers.FeedForward, layers.Flip


@dataclass(frozen=True)
class Program:
    seed: int
    runner: str
    checkpointing: str | None
    budget: float  # the compiler's `activation_memory_budget`
    dtype: torch.dtype  # of the parameters and the inputs
    autocast: torch.dtype | None
    frozen: float  # each parameter's chance of being frozen
    learned_inputs: bool
    dropout: float  # in one layer only, since the compiler may draw seeds in any order
    stages: tuple  # each is the classes of some layers that do not depend on each other
    grid: tuple  # the sharded axis's entry is not read
    parallel: seqfuse.SequenceParallel | None
    calls: tuple  # the shard sizes of each
    tell: bool  # whether attention is given `shard_sizes`
    whole: bool  # whether the network splits its input and gathers its output

    @property
    def ranks(self):
        return len(self.calls[0])

    @property
    def dim(self):
        return self.parallel.dim if self.parallel else 1

    def layout(self, sizes):
        grid = (*self.grid[: self.dim - 1], sum(sizes), *self.grid[self.dim :])
        sizes = sizes if self.parallel else None
        return Layout(grid, sizes, sizes if self.tell else None)

    def inputs(self, sizes):
        """The whole video and the text."""
        generator = torch.Generator().manual_seed(self.seed)
        shapes = (SAMPLES, *self.layout(sizes).grid, WIDTH), (SAMPLES, TEXT, WIDTH)
        return [torch.randn(shape, generator=generator).to(DEVICE, self.dtype) for shape in shapes]


def draw(runner, ranks, seed):
    rng = random.Random(f"{runner} {ranks} {seed}")
    axes = rng.randint(1, 3)
    dim = rng.randint(1, axes) if ranks > 1 else 1
    strategies = ["auto", "heads", "windows", "ring", *(["heads2xring2"] if ranks == 4 else [])]
    parallel = seqfuse.SequenceParallel(None, dim, rng.choice(strategies), rng.choice([None, 1, 2]))
    kinds = (*ATTENTION, *OTHERS, *([layers.Multihead] * 2 if dim == 1 else []))
    stages = [rng.choices(kinds, k=rng.randint(1, 2)) for _ in range(rng.randint(1, 2))]
    dropout = rng.choice([0.0, 0.0, 0.3])
    rng.choice(stages)[0] = layers.SelfAttention if dropout else rng.choice(ATTENTION)
    # A program that was exported from within a reentrant checkpoint has no gradients.
    reentrant = None if runner == "export" else "reentrant"
    checkpointing = rng.choice([None, None, "plain", "selective", reentrant])
    autocast = rng.choice([None, None, None, torch.bfloat16, torch.float16])
    dtype = torch.float32 if autocast else rng.choice([torch.float32, torch.float64])
    return Program(
        seed=seed,
        runner=runner,
        checkpointing=checkpointing,
        budget=1.0 if runner in ("eager", "export") else rng.choice([1.0, 1.0, 0.5, 0.05, 0.0]),
        dtype=torch.float32 if "inductor" in runner else dtype,  # it rounds RoPE's tables otherwise
        autocast=autocast,
        frozen=rng.choice([0.0, 0.0, 0.5, 1.0]),
        learned_inputs=checkpointing == "reentrant" or rng.random() < 0.7,
        dropout=dropout,
        stages=tuple(map(tuple, stages)),
        grid=tuple(rng.randint(2, 4) for _ in range(axes)),
        parallel=parallel if ranks > 1 else None,
        calls=tuple(_draw_sizes(rng, ranks) for _ in range(2 if "dynamic" in runner else 1)),
        tell=rng.random() < 0.5,
        whole=rng.random() < 0.5,
    )


def _draw_sizes(rng, ranks):
    """At least three tokens in all. The compiler treats lengths of 0 and 1 apart."""
    sizes = [rng.randint(3, 7), *(rng.choice([0, 0, 1, 2, 5]) for _ in range(ranks - 1))]
    return tuple(rng.sample(sizes, ranks))


class Network(nn.Module):
    """Stages of `x + the sum of some layers on norm(x)`, with the same weights on every rank."""

    def __init__(self, program):
        super().__init__()
        self.program, rng = program, random.Random(program.seed)
        torch.manual_seed(program.seed)
        dropouts = [{"dropout": program.dropout}]

        def build(kind):
            options = dropouts.pop() if dropouts and kind is layers.SelfAttention else {}
            return kind(rng, len(program.grid), **options)

        self.stages = nn.ModuleList(nn.ModuleList(map(build, kinds)) for kinds in program.stages)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in self.stages)
        for parameter in self.parameters():  # norms start as 1, and some biases as 0
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
            parameter.requires_grad_(rng.random() >= program.frozen)
        self.to(DEVICE, program.dtype)

    def shard(self):
        for stage in self.stages:
            for layer in stage:
                layer.shard(self.program.parallel)
        return self

    def forward(self, x, text, sizes):
        program, layout = self.program, self.program.layout(sizes)
        splits = program.whole and program.parallel is not None
        x = seqfuse.split(x, program.dim, sizes=sizes) if splits else x
        for index in range(len(self.stages)):
            x = self.checkpointed(functools.partial(self.stage, index, layout), x, text)
        return seqfuse.gather(x, program.dim, sizes=sizes) if splits else x

    def stage(self, index, layout, x, text):
        normed = self.norms[index](x)
        for layer in self.stages[index]:
            x = x + layer(normed, text, layout)
        return x

    def checkpointed(self, function, *arguments):
        kind = self.program.checkpointing
        if kind is None:
            return function(*arguments)
        options = {"context_fn": _keeping_attention} if kind == "selective" else {}
        return checkpoint(function, *arguments, use_reentrant=kind == "reentrant", **options)

    def formula(self, x, text, sizes):
        for norm, stage in zip(self.norms, self.stages, strict=True):
            normed = norm(x)
            x = x + sum(layer.formula(normed, text, self.program.layout(sizes)) for layer in stage)
        return x


_keeping_attention = functools.partial(
    create_selective_checkpoint_contexts,
    [torch.ops.seqfuse.attention_block.default, torch.ops.seqfuse.attention.default],
)


def casting(program):
    dtype = program.autocast
    return torch.autocast(DEVICE.type, dtype) if dtype else contextlib.nullcontext()


def runnable(network, example):
    """`network`, as its program says to run it. Only export reads the `example` arguments."""
    runner = network.program.runner
    if runner == "eager":
        return network
    if runner == "export":
        with casting(network.program):
            return torch.export.export(network, example).module()
    torch.compiler.reset()
    backend = "inductor" if "inductor" in runner else "aot_eager_decomp_partition"
    return torch.compile(network, fullgraph=True, dynamic="dynamic" in runner, backend=backend)
