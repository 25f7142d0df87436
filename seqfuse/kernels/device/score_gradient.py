"""The gradient of a tile of scores, which the kernels for the biases' gradients sum up."""

import triton.language as tl

from seqfuse.kernels.device.head import all_dots, load_head
from seqfuse.kernels.device.language import device
from seqfuse.kernels.device.masks import added_scores, kept_by_row
from seqfuse.kernels.device.operands import (
    Bias,
    DropoutArguments,
    GroupTables,
    HeadShape,
    Relative,
    Strided,
)
from seqfuse.kernels.device.pattern import number_of, visible, walked
from seqfuse.kernels.device.scores import Scoring, exp_of, scores_of
from seqfuse.kernels.device.streaming import DELTA, LSE, RESCALE, load_keys
from seqfuse.kernels.device.tokens import Span


@device
def score_gradient(
    Q: Strided,
    K: Strided,
    V: Strided,
    dO: Strided,
    stats: tl.tensor,
    length: tl.tensor,
    bias: Bias,
    relative: Relative,
    drop: DropoutArguments,
    q_tables: GroupTables,
    k_tables: GroupTables,
    shape: HeadShape,
    scoring: Scoring,
    queries: Span,
    keys: Span,
    query: tl.tensor,
    key: tl.tensor,
    head: tl.tensor,
    Q_PER_KV: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[queries, keys] at the places `query` and `key` of the only group; 0 for a hidden pair.

    `stats` points to this head's, which were summed again since there is a bias.
    """
    rows = walked(q_tables, queries, query, query < queries.length)
    k, v, columns = load_keys(K, V, k_tables, keys, key, head // Q_PER_KV, shape, True)
    row_lse = tl.load(stats + query + length * LSE, mask=rows.valid, other=0.0)
    delta = tl.load(stats + query + length * DELTA, mask=rows.valid, other=0.0)
    rescale = tl.load(stats + query + length * RESCALE, mask=rows.valid, other=0.0)
    number, numbers = (
        number_of(q_tables, query, rows.valid),
        number_of(k_tables, key, columns.valid),
    )

    dots = all_dots(load_head(Q, rows, head, shape), k, PRECISION)
    added = added_scores(bias, relative, queries.sample, head, number, numbers, 0)
    scores = scores_of(dots, scoring, added, True) - row_lse[:, None]
    allowed = visible(q_tables, k_tables, query, key, columns) & rows.valid[:, None]
    p = exp_of(tl.where(allowed, scores, float("-inf")), True) * rescale[:, None]
    dp = all_dots(load_head(dO, rows, head, shape), v, PRECISION)
    if drop is not None:
        keep = kept_by_row(drop, queries.sample, head, number, numbers[None, :])
        dp = tl.where(keep, dp * drop.scale, 0.0)
    return p * (dp - delta[:, None])
