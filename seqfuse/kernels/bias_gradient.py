"""The gradient of an additive bias, summed over the axes along which it is broadcast.

A program owns one tile of the bias and visits every tile of scores that it was added to. That
repeats two matmuls, but needs neither atomics nor a gradient of the full `[B, heads, Lq, Lk]`.
"""

import math

import triton.language as tl
from torch import Tensor

from seqfuse.kernels import operands
from seqfuse.kernels.head import all_dots, load_head
from seqfuse.kernels.language import blocks, device, kernel, zeros
from seqfuse.kernels.launch import ceil_div, choose_tile, launch
from seqfuse.kernels.masks import bias_address, biased, exp_of, kept_by_row
from seqfuse.kernels.operands import (
    Bias,
    DropoutArguments,
    GroupTables,
    HeadShape,
    Strided,
    strided,
)
from seqfuse.kernels.streaming import (
    DELTA,
    RESCALE,
    TOP,
    longest_keys,
    stats_of,
    visible,
)
from seqfuse.kernels.tokens import find_group, members
from seqfuse.layout.spec import Spec


@device
def pick(own: tl.tensor, visit: tl.tensor, count: tl.tensor, SUMMED: tl.constexpr) -> tl.tuple:
    """Take an index below `count` off the visit if the axis is summed, else off the program."""
    if SUMMED:
        index, visit = visit % count, visit // count
    else:
        index, own = own % count, own // count
    return index, own, visit


@device
def place(
    visit: tl.tensor,
    samples: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    SUMMED: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """The sample, head, queries and keys of this program's visit number `visit`."""
    own, visit = tl.program_id(0), tl.cast(visit, tl.int32)
    column, own, visit = pick(own, visit, blocks(keys, COLUMNS), False)
    row, own, visit = pick(own, visit, blocks(queries, ROWS), SUMMED[2])
    head, own, visit = pick(own, visit, heads, SUMMED[1])
    sample, own, visit = pick(own, visit, samples, SUMMED[0])
    return sample, head, row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)


@kernel
def bias_gradient(
    Q: Strided,
    K: Strided,
    V: Strided,
    dO: Strided,
    dbias: Bias,
    SUMMED: tl.tuple,
    stats: tl.tensor,
    length: tl.tensor,
    samples: tl.tensor,
    visits: tl.tensor,
    bias: Bias,
    drop: DropoutArguments,
    q_tables: GroupTables,
    k_tables: GroupTables,
    shape: HeadShape,
    scale: tl.tensor,
    groups: tl.tensor,
    longest_q: tl.tensor,
    longest_k: tl.tensor,
    heads: tl.tensor,
    SHARING: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`SUMMED` says for sample, head and query whether the bias is broadcast."""
    total = zeros(ROWS, COLUMNS)
    for visit in tl.range(0, visits):
        sample, head, query, key = place(
            visit, samples, heads, longest_q, longest_k, SUMMED, ROWS, COLUMNS
        )
        queries, keys = (
            find_group(q_tables, sample, 0, longest_q),
            find_group(k_tables, sample, 0, longest_k),
        )
        rows = members(q_tables, queries, query, query < queries.length)
        columns = members(k_tables, keys, key, key < keys.length)
        k, v = (
            load_head(K, columns, head // SHARING, shape),
            load_head(V, columns, head // SHARING, shape),
        )
        at = stats_of(stats, sample, head, heads, length, True, drop) + query
        top = tl.load(at + length * TOP, mask=rows.valid, other=0.0)
        delta = tl.load(at + length * DELTA, mask=rows.valid, other=0.0)
        rescale = tl.load(at + length * RESCALE, mask=rows.valid, other=0.0)

        scores = all_dots(load_head(Q, rows, head, shape), k, PRECISION) * scale
        scores = biased(scores, bias, sample, head, query[:, None], key[None, :])
        allowed = visible(query, key, keys.length, CAUSAL) & rows.valid[:, None]
        p = exp_of(tl.where(allowed, scores - top[:, None], float("-inf")), True) * rescale[:, None]
        dp = all_dots(load_head(dO, rows, head, shape), v, PRECISION)
        if drop is not None:
            dp = tl.where(
                kept_by_row(drop, sample, head, query, key[None, :]), dp * drop.scale, 0.0
            )
        total += p * (dp - delta[:, None])

    sample, head, query, key = place(0, samples, heads, longest_q, longest_k, SUMMED, ROWS, COLUMNS)
    if SUMMED[2]:
        total = tl.sum(total, 0)[None, :]
    target, inside = bias_address(dbias, sample, head, query[:, None], key[None, :])
    total += tl.load(target, mask=inside)
    tl.debug_barrier()  # several warps may load an element that one of them stores
    tl.store(target, total, mask=inside)


def backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    dout: Tensor,
    stats: Tensor,
    spec: Spec,
    dbias: Tensor,
    shared: tuple[object, ...],
) -> None:
    """Add to the float32 `dbias`, which differs by key. `streaming_dq` left the `stats`.

    `shared` is `streaming.shared_arguments`.
    """
    q = inputs[0]
    samples, length, heads, _ = q.shape
    tile = choose_tile("bias_gradient", q)
    keys = longest_keys(spec)
    counts = samples, heads, ceil_div(length, tile.rows), ceil_div(keys, tile.columns)
    summed = [size == 1 for size in dbias.shape]
    visits = math.prod(count for count, flag in zip(counts, summed, strict=True) if flag)
    launch(
        bias_gradient,
        tile,
        math.prod(counts) // max(visits, 1),
        *map(strided, (*inputs, dout)),
        operands.bias(dbias, *dbias.shape[2:]),
        tuple(operands.constant(int(flag)) for flag in summed),
        *(stats, length, samples, visits),
        *shared,
    )
