"""The patterns by their definitions, pair by pair. They share no code with `.mask` or a walk."""

import functools
import math

import torch
from torch.nn.functional import linear, pad

import seqfuse
from tests.support import reference


def each(value, axes):
    return value if isinstance(value, tuple) else (value,) * axes


def neighbours(length, size, stride, dilation, causal):
    def sees(i, j):
        line, place = i % dilation, i // dilation
        n = math.ceil((length - line) / dilation)
        k, first = n if size == -1 else min(size, n), place // stride * stride
        if causal:
            low, high = max(0, min(first + stride - 1, n - 1) - k + 1), place
        else:
            low = min(max(first + stride // 2 - k // 2, 0), n - k)
            high = low + k - 1
        return j % dilation == line and low <= j // dilation <= high

    return table(sees, length, length)


def sliding(length, keys, left, right):
    def sees(i, j):
        centre = i + keys - length
        return (left == -1 or j >= centre - left) and (right == -1 or j <= centre + right)

    return table(sees, length, keys)


def chunks(length, pattern):
    def sees(i, j):
        end, window, sink = (i // pattern.chunk + 1) * pattern.chunk, pattern.window, pattern.sink
        return j < end and (window is None or j < sink or j >= end - (window - sink))

    return table(sees, length, length)


def table(sees, queries, keys):
    return torch.tensor([[sees(i, j) for j in range(keys)] for i in range(queries)])


def coordinates(grid):
    return torch.stack(torch.unravel_index(torch.arange(math.prod(grid)), grid))


def tile_of(grid, tile):
    """Each token's tile, and how many there are."""
    number, count = 0, 1
    for c, length, size in zip(coordinates(grid), grid, tile, strict=True):
        number, count = number * -(-length // size) + c // size, count * -(-length // size)
    return number, count


def top_blocks(pattern, grid, q, k):
    """The `BlockSparse` that `pattern` chooses, for the grid's q and k `[B, L, heads, D]`."""
    number, count = tile_of(grid, pattern.tile)
    q, k = (
        torch.stack([x[:, number == n].detach().double().mean(1) for n in range(count)], 2)
        for x in (q.cpu(), k.cpu())
    )
    products = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    keep = min(max(math.ceil(pattern.keep * count - 1e-9), 1), count)
    order = products.argsort(dim=3, descending=True, stable=True)
    return seqfuse.BlockSparse(order[..., :keep], pattern.tile)


def mask_of(pattern, grid, key_grid=None):
    axes = len(grid)
    if isinstance(pattern, seqfuse.Packed):
        run = torch.tensor([n for n, size in enumerate(pattern.lengths) for _ in range(size)])
        return run[:, None] == run
    if isinstance(pattern, seqfuse.BlockSparse):
        (number, count), indices = tile_of(grid, pattern.tile), pattern.indices.cpu()
        named = indices[..., None] == torch.arange(count)
        if pattern.counts is not None:
            named = (
                named
                & (torch.arange(indices.shape[3]) < pattern.counts.cpu()[..., None])[..., None]
            )
        return named.any(3)[:, :, number][..., number]
    if isinstance(pattern, seqfuse.Neighborhood):
        fields = pattern.size, pattern.stride, pattern.dilation, pattern.causal
        masks = map(neighbours, grid, *(each(value, axes) for value in fields))
    elif isinstance(pattern, seqfuse.Sliding):
        sides = each(pattern.left, axes), each(pattern.right, axes)
        masks = map(sliding, grid, key_grid or grid, *sides)
    else:
        masks = [chunks(grid[0], pattern), *(sliding(n, n, -1, -1) for n in grid[1:])]
    return functools.reduce(torch.kron, masks)


def relative_scores(relative_bias, grid):
    radii = torch.tensor(relative_bias.shape[1:])[:, None, None] // 2
    distance = coordinates(grid)[:, :, None] - coordinates(grid)[:, None]
    return relative_bias[(slice(None), *(distance.clamp(-radii, radii) + radii))]


def attention(
    q, k, v, *, pattern=None, grid=None, replicated=(0, 0), window=None, shift=None, bias=None,
    relative_bias=None, **options,
):  # fmt: skip
    """`seqfuse.attention`, with everything that depends on the grid put into a dense bias."""
    shape, ends = tuple(grid or q.shape[1:-2]), replicated * 2
    allowed = None if window is None else reference.allowed_pairs(shape, window, shift)
    if isinstance(pattern, seqfuse.TopBlocks):
        norm, rope, seen = options.get("qk_norm"), options.get("rope"), []
        for x, side in ((q, "q"), (k, "k")):
            if norm is not None:
                own = getattr(norm, f"{side}_weight"), getattr(norm, f"{side}_bias")
                x = reference.normalised(x, *own, norm)
            x = reference.rotate(x, rope).flatten(1, -3)
            seen.append(x[:, replicated[0] : x.shape[1] - replicated[1]])
        pattern = top_blocks(pattern, shape, *seen)
    if pattern is not None:
        allowed = mask_of(pattern, shape, grid or k.shape[1:-2])
    scores = reference.wide(q.new_zeros(()))
    if bias is not None:
        scores = scores.where(bias, -math.inf) if bias.dtype == torch.bool else scores + bias
    if relative_bias is not None:
        scores = scores + pad(relative_scores(relative_bias, shape), ends)
    if allowed is not None:
        scores = scores.where(pad(allowed, ends, value=True).to(q.device), -math.inf)
    return reference.attention(q, k, v, bias=scores, **options)


def attention_block(
    x, qkv_weight, qkv_bias, out_weight, out_bias, num_heads, *, num_kv_heads=None, **options
):
    heads = [num_heads, *[num_kv_heads or num_heads] * 2]
    q, k, v = linear(x, qkv_weight, qkv_bias).unflatten(-1, (sum(heads), -1)).split(heads, -2)
    return linear(attention(q, k, v, **options).flatten(-2), out_weight, out_bias)
