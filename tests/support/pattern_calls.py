"""Seeded calls with a pattern and whatever goes with it, and their comparison with float64."""

import math
import random
from dataclasses import dataclass, replace
from functools import partial

import torch

import seqfuse
from seqfuse.layout import dropout
from tests.support import DEVICE, patterns
from tests.support.cases import DTYPES, Case, NormCase
from tests.support.compare import assert_accurate
from tests.support.sharded import cut, sharded

BOXES = ("Neighborhood", "Sliding", "ChunkCausal")
KINDS = (*BOXES, "BlockSparse", "TopBlocks", "Packed", "window", "full")


def draw_pattern(rng, kind, grid, samples, heads):
    """The options that say which pairs are allowed."""

    def per_axis(draw):
        return tuple(draw(length) for length in grid)

    tile = per_axis(lambda n: rng.randint(max(1, n // 5), n + 1))
    if kind == "Neighborhood":
        size = per_axis(lambda n: rng.choice([-1, *[rng.randint(1, n // 2 + 2)] * 4]))
        stride = tuple(rng.choice([1, rng.randint(1, max(1, k))]) for k in size)
        dilation, causal = (
            per_axis(lambda _, s=s: rng.choice(s)) for s in ([1, 1, 2, 3], [0, 0, 1])
        )
        return {"pattern": seqfuse.Neighborhood(size, stride, dilation, tuple(map(bool, causal)))}
    if kind == "Sliding":
        sides = (per_axis(lambda n: rng.randint(-1, n // 3 + 1)) for _ in range(2))
        return {"pattern": seqfuse.Sliding(*sides)}
    if kind == "ChunkCausal":
        chunk, sink = rng.randint(1, grid[0] // 3 + 1), rng.randint(0, 2)
        window = rng.choice([None, chunk + sink + rng.randint(0, 3)])
        return {"pattern": seqfuse.ChunkCausal(chunk, window, sink)}
    if kind == "BlockSparse":
        tiles = patterns.tile_of(grid, tile)[1]
        shape, room = (
            (rng.choice([1, samples]), rng.choice([1, heads]), tiles),
            rng.randint(1, tiles),
        )
        counts = torch.randint(room + 1, shape).to(DEVICE) if rng.random() < 0.6 else None
        indices = torch.rand(*shape, tiles).argsort()[..., :room].to(DEVICE)
        return {"pattern": seqfuse.BlockSparse(indices, tile, counts)}
    if kind == "TopBlocks":
        return {"pattern": seqfuse.TopBlocks(tile, rng.random())}
    if kind == "Packed":
        return {"pattern": seqfuse.Packed(cut(rng, grid[0], rng.randint(1, 6)))}
    if kind == "window":
        shift = per_axis(lambda n: rng.randint(0, n)) if rng.random() < 0.5 else None
        return {"window": per_axis(lambda n: rng.choice([-1, rng.randint(1, n)])), "shift": shift}
    return {}


@dataclass(frozen=True)
class PatternCall:
    case: Case
    options: dict
    tensors: dict  # the biases
    replicated: tuple = (0, 0)
    dropout_p: float = 0.0

    def check(self, backend, block=False, parallel=None, sizes=None, tell=False):
        case, name = self.case, "attention_block" if block else "attention"
        options = case.block_options() if block else case.options() | {"return_lse": case.lse}
        options |= self.options
        formula = partial(
            case.assembled(getattr(patterns, name), formula=True),
            replicated=self.replicated,
            dropped=self._dropped(),
        )
        op = case.assembled(getattr(seqfuse, name))
        if parallel is None:
            op = partial(op, replicated=self.replicated)
        else:
            op = sharded(op, parallel, sizes, tell, self.replicated)

        def ours(**tensors):
            torch.manual_seed(1)
            return op(**tensors, **options, dropout_p=self.dropout_p)

        tensors = (case.block() if block else case.qkv()) | self.tensors
        with seqfuse.use_backend(backend):
            assert_accurate(ours, partial(formula, **options), tensors)

    def _dropped(self):
        if not self.dropout_p:
            return None
        case = self.case
        sizes = (
            case.samples,
            case.heads,
            math.prod(case.grid),
            math.prod(case.key_grid or case.grid),
        )
        numbers = (torch.arange(n, dtype=torch.int32, device=DEVICE) for n in sizes)
        torch.manual_seed(1)
        places = torch.meshgrid(*numbers, indexing="ij")
        kept = dropout.keep_mask(dropout.new_seed(DEVICE), self.dropout_p, *places)
        return kept / (1 - self.dropout_p)


def draw(seed, kind, most_tokens, most_heads=4):
    rng = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    axes = 1 if kind == "Packed" else rng.randint(1, 3)
    longest = round(most_tokens ** (1 / axes))
    grid = tuple(
        rng.choice([1, *[rng.randint(longest // 2, longest + 1)] * 7]) for _ in range(axes)
    )
    samples, heads = rng.randint(1, 2), rng.randint(1, most_heads)
    options, ends = draw_pattern(rng, kind, grid, samples, heads), (0, 0)
    if rng.random() < 0.5:
        ends = tuple(rng.choice([0, rng.randint(1, 5)]) for _ in range(2))
        options["grid"], shape = grid, (math.prod(grid) + sum(ends),)
    else:
        shape = grid
    case = Case(
        shape,
        samples,
        heads,
        head_dim=rng.choice([8, 16, 24]),
        # In half precision, two nearly equal tiles may change places.
        dtype=torch.float32 if kind == "TopBlocks" else DTYPES[seed % 3],
        causal=kind in ("Packed", "window", "full") and not any(ends) and rng.random() < 0.4,
        softcap=rng.choice([None] * 5 + [2.0]),
        rope=rng.choice([None, "adjacent", "halves"]),
        layout=rng.choice(["dense", "dense", "transposed", "padded"]),
        key_heads=rng.choice([None, heads // 2 if heads % 2 == 0 else 1]),
        qk_norm=NormCase.draw(rng) if rng.random() < 0.4 else None,
        lse=rng.random() < 0.3,
        width=20,
    )
    tokens, tensors = math.prod(shape), {}
    if rng.random() < 0.3:
        case = replace(case, key_lengths=tuple(rng.randint(0, tokens) for _ in range(samples)))
    if rng.random() < 0.35:
        full = samples, heads, tokens, tokens
        bias = case.random(*(n if rng.random() < 0.6 else 1 for n in full[:3]), tokens)
        tensors["bias"] = bias if rng.random() < 0.6 else bias < 0.7
    if kind == "full" or (kind in ("Neighborhood", "Sliding", "window") and rng.random() < 0.5):
        tensors["relative_bias"] = case.random(heads, *(2 * rng.randint(0, n) + 1 for n in grid))
    # Without a pattern, dropout goes by a token's place in its window, which other tests cover.
    dropout_p = 0.25 if kind != "window" and rng.random() < 0.2 else 0.0
    return PatternCall(case, options, tensors, ends, dropout_p)
