"""`attention` and `attention_block`: check the arguments once, then call the op."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.group import SequenceParallel
from seqfuse.core import checks
from seqfuse.core.autocast import NO_CONTEXT, autocast_all, without_autocast
from seqfuse.core.records import replaced
from seqfuse.core.tensors import is_dtensor
from seqfuse.core.torch_internals import any_autocast_enabled, below_autograd
from seqfuse.layout.cache import TABLES
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.qk_norm import QKNorm
from seqfuse.layout.rope import Rope
from seqfuse.layout.sparse.rules import UserPattern
from seqfuse.ops import attention_checks, attention_op, block_op, eager
from seqfuse.ops.backends import selection
from seqfuse.ops.call import Call
from seqfuse.ops.kv_cache import KVCache
from seqfuse.ops.library import AttentionOp, Tensors
from seqfuse.ops.options import Options, needs_one_grid, tensors_of, without_tensors
from seqfuse.ops.request import NORM_EPS, option_tensors, options_of, unwrap
from seqfuse.ops.request import Request as Request

# A layer's weight and bias. For q, k and v, either may be a tuple with an entry for each.
Layer = tuple[Any, Any]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Sequence[int] | None = None,
    shift: Sequence[int] | None = None,
    causal: bool = False,
    scale: float | None = None,
    bias: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
    rope: Rope | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    parallel: SequenceParallel | None = None,
    shard_sizes: Sequence[int] | None = None,
    replicated: Sequence[int] = (0, 0),
    softcap: float | None = None,
    qk_norm: QKNorm | None = None,
    pattern: UserPattern | None = None,
    grid: Sequence[int] | None = None,
    relative_bias: Tensor | None = None,
    cache: KVCache | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention on a token grid: full, within windows, or by a sliding or sparse pattern.

    Args:
        q: `[B, *grid, heads, D]`.
        k, v: like `q`, with as many heads or a divisor of that. In full attention without `rope`,
            and under `Sliding` on one axis, they may have any length.
        window: a size for each grid axis, or -1 for all of it. Coordinate c is in window
            `(c + shift) // size`; nothing wraps around. None is full attention.
        causal: a query sees the keys up to its own place in its window, in row-major order.
        scale: of the scores; `D ** -0.5` by default.
        bias: broadcastable to `[B, heads, Lq, Lk]` over the flattened grids. Boolean (True is
            attend), or added to the scores.
        key_lengths: `[B]`; each sample attends to that many of its first keys.
        rope: tables over the global grid that rotate q and k.
        return_lse: also return the log-sum-exp of the scores, `[B, *grid, heads]`.
        parallel: q, k and v are this rank's shards. `bias`, `key_lengths` and `rope` still
            describe the whole sequence. For DTensors it follows from their placements, which the
            result gets too.
        shard_sizes: every rank's length along `parallel.dim`. Saves exchanging them.
        replicated: with flat tokens, every rank holds these many tokens before
            and after its shard, such as text. The sequence is `[front, *shards, back]`, and
            `shard_sizes` leaves them out. Their gradient is complete once summed over the ranks.
            With `grid` they are global tokens, which see and are seen by every token.
        softcap: t > 0 makes a score `t·tanh(scale·q·k / t)`, before the bias and the masks.
        qk_norm: normalises q and k, before `rope`.
        pattern: a `Neighborhood`, `Sliding`, `ChunkCausal`, `BlockSparse`, `TopBlocks` or `Packed`,
            in place of `window`.
        grid: for flat input `[B, front + tokens + back, ...]`, the global shape of the tokens
            between the replicated ones. `rope` then covers the flat sequence.
        relative_bias: `[heads, 2·r + 1 for each grid axis]`. A score gains the entry at
            `clamp(query - key, -r, r) + r`. With `window`, `Neighborhood`, `Sliding` or neither.
        cache: the input is one chunk of frames, which also attends to the frames in the cache.

    Returns:
        A tensor shaped like `q`. A query with no key gives zeros, and a log-sum-exp of -inf.

    Example:
        >>> q = k = v = torch.randn(2, 4, 16, 16, 8, 72)  # [B, T, H, W, heads, D]
        >>> attention(q, k, v, window=(-1, 8, 8)).shape
        torch.Size([2, 4, 16, 16, 8, 72])
    """
    request = Request(
        window, shift, causal, scale, bias, key_lengths, rope, dropout_p,
        parallel, shard_sizes, replicated, return_lse, softcap=softcap, qk_norm=qk_norm,
        pattern=pattern, grid=grid, relative_bias=relative_bias, cache=cache,
    )  # fmt: skip
    out, lse = attend(q, k, v, request)
    return (out, lse) if return_lse else out


def attention_block(
    x: Tensor,
    qkv_weight: Tensor | Sequence[Tensor],
    qkv_bias: Tensor | Sequence[Tensor | None] | None,
    out_weight: Tensor,
    out_bias: Tensor | None,
    num_heads: int,
    *,
    window: Sequence[int] | None = None,
    shift: Sequence[int] | None = None,
    causal: bool = False,
    scale: float | None = None,
    bias: Tensor | None = None,
    key_lengths: Tensor | Sequence[int] | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_eps: float = NORM_EPS,
    rope: Rope | None = None,
    dropout_p: float = 0.0,
    parallel: SequenceParallel | None = None,
    shard_sizes: Sequence[int] | None = None,
    replicated: Sequence[int] = (0, 0),
    softcap: float | None = None,
    qk_norm: QKNorm | None = None,
    num_kv_heads: int | None = None,
    pattern: UserPattern | None = None,
    grid: Sequence[int] | None = None,
    relative_bias: Tensor | None = None,
    cache: KVCache | None = None,
) -> Tensor:
    """A whole self-attention layer: QKV projection, QK norm, RoPE, attention, output projection.

    Args:
        x: `[B, *grid, C]`.
        qkv_weight: `[(num_heads + 2·num_kv_heads)·D, C]`: the rows of q, then k, then v, each head
            by head. Or a tuple `(q, k, v)` of weights, which are not concatenated.
        qkv_bias: one entry for each of those rows. Or a tuple, whose entries may be None.
        out_weight: `[outputs, num_heads·D]`.
        q_norm_weight, k_norm_weight, norm_eps: short for
            `qk_norm=QKNorm(q_norm_weight, k_norm_weight, eps=norm_eps)`.
        num_kv_heads: the heads of k and v, a divisor of `num_heads`; by default, as many. Query
            head h reads key head `h // (num_heads / num_kv_heads)`.

    The other arguments are those of `attention`.

    Returns:
        `[B, *grid, outputs]`.

    Example:
        >>> x, qkv, out = torch.randn(2, 16, 4, 4, 64), torch.randn(192, 64), torch.randn(64, 64)
        >>> attention_block(x, qkv, None, out, None, 4, window=(-1, 1, 1)).shape
        torch.Size([2, 16, 4, 4, 64])
    """
    request = Request(
        window, shift, causal, scale, bias, key_lengths, rope, dropout_p,
        parallel, shard_sizes, replicated, False, q_norm_weight, k_norm_weight, norm_eps, softcap,
        qk_norm, num_kv_heads, pattern, grid, relative_bias, cache,
    )  # fmt: skip
    return attend_block(x, (qkv_weight, qkv_bias), (out_weight, out_bias), num_heads, request)


def attend(q: Tensor, k: Tensor, v: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    """`attention` with its options as one value. The log-sum-exp is filled only if requested."""
    if is_dtensor(q):
        layout, request = unwrap("q", q, q.dim() - 2, request, k)
        results = attend(layout.local("q", q), layout.local("k", k), layout.local("v", v), request)
        return layout.wrap(results[0]), layout.wrap(results[1])
    outputs = _run(attention_op.OP, _check_attention, (q, k, v), None, request)
    return outputs[0], outputs[1]


def attend_block(x: Tensor, qkv: Layer, out: Layer, heads: int, request: Request) -> Tensor:
    """`attention_block` with its options as one value, and each layer as (weight, bias)."""
    if is_dtensor(x):
        layout, request = unwrap("x", x, x.dim() - 1, request)

        def whole(name: str, value: Any) -> Any:
            if _is_tuple(value):
                return [layout.whole(name, each) for each in value]
            return layout.whole(name, value)

        qkv = whole("qkv_weight", qkv[0]), whole("qkv_bias", qkv[1])
        out = whole("out_weight", out[0]), whole("out_bias", out[1])
        return layout.wrap(attend_block(layout.local("x", x), qkv, out, heads, request))
    if not (_is_tuple(qkv[0]) or _is_tuple(qkv[1])):
        return _run(block_op.OP, _check_block, (x, *qkv, *out), heads, request)[0]
    with raising_together(request.peers):
        operands = x, *_separate(qkv, heads, request.num_kv_heads), *out
    return _run(block_op.SEPARATE_OP, _check_block, operands, heads, request)[0]


def attend_joint(
    streams: Sequence[tuple[Tensor, Layer, Layer]],
    heads: int,
    context_first: bool,
    request: Request,
) -> tuple[Tensor, Tensor]:
    """A layer over two streams, x and then the context, each with its two projections.

    Both are `[B, tokens, C]`. Every rank holds the whole context.
    """
    operands: list[Tensor | None] = []
    with raising_together(request.peers):
        for x, qkv, out in streams:
            is_packed = not (_is_tuple(qkv[0]) or _is_tuple(qkv[1]))
            layers = (
                (*qkv, *[None] * 4) if is_packed else _separate(qkv, heads, request.num_kv_heads)
            )
            operands += [x, *layers, *out]
    request = with_context(request, streams[1][0].shape[1], context_first)
    outputs = _run(block_op.JOINT_OP, _check_joint, tuple(operands), heads, request)
    return outputs[0], outputs[1]


def with_context(request: Request, tokens: int, first: bool) -> Request:
    """`request` for a sequence that begins or ends with a context of so many `tokens`."""
    return replaced(request, joint=True, replicated=(tokens, 0) if first else (0, tokens))


def _is_tuple(value: object) -> bool:
    return isinstance(value, (tuple, list))


def _separate(qkv: Layer, heads: int, key_heads: int | None) -> list[Tensor | None]:
    """The weight and the bias of q, then those of k and of v. A packed one is cut into views."""
    heads, key_heads = attention_checks.head_counts(heads, key_heads)
    both = []
    for name, value in zip(("qkv_weight", "qkv_bias"), qkv, strict=True):
        if isinstance(value, Tensor):
            head_dim = attention_checks.packed_rows(name, value, heads, key_heads)
            value = value.split(list(HeadLayout(heads, key_heads, head_dim).widths))
        elif value is None:
            value = None, None, None
        elif not _is_tuple(value):
            raise TypeError(f"{name} must be a tensor or a tuple, got {type(value).__name__}")
        elif len(value) != 3:
            raise ValueError(f"{name} must have entries for q, k and v, got {len(value)}")
        both.append(value)
    for index, weight in enumerate(both[0]):
        checks.tensor(f"qkv_weight[{index}]", weight)
    return [tensor for layer in zip(*both, strict=True) for tensor in layer]


class _Checked(NamedTuple):
    """What a repeated eager call finds under its key."""

    options: Options  # without their tensors
    has_tensors: bool
    call: Call | None  # None if the ranks must exchange their sizes first


def _run(
    op: AttentionOp,
    check: Callable[[Tensors, Any, Request], Options],
    operands: Tensors,
    heads: int | None,
    request: Request,
) -> Sequence[Tensor]:
    """Check the arguments and run the op: without the dispatcher, if the call has a key."""
    key, casts = None, False
    if not torch.compiler.is_compiling():
        casts = any_autocast_enabled()
        operands = autocast_all(operands) if casts else operands
        key = eager.key_of((*operands, heads, selection.chosen()), request)
    peers = request.peers
    if key is None:
        with raising_together(peers):
            operands = autocast_all(operands)
            options = check(operands, heads, request)
        return op(operands, options)

    known: _Checked | None = TABLES.find(key)
    if known is None:
        with raising_together(peers):
            options = check(operands, heads, request)
        known = _remember(key, op, operands, options, peers)
    elif known.has_tensors:
        with raising_together(peers):
            options = known.options._replace(**option_tensors(request, operands[0]))
    else:
        options = known.options
    with without_autocast(operands[0]) if casts else NO_CONTEXT, below_autograd():
        call = known.call if peers is None else None
        call = call or op.prepare(operands, options)
        outputs = op.forward(call, operands, options)
        if not (request.any_strides or outputs.result.is_contiguous()):
            outputs = outputs._replace(result=outputs.result.contiguous())
    return op.with_backward(call, operands, options, outputs)


def _remember(
    key: Hashable, op: AttentionOp, operands: Tensors, options: Options, peers: str | None
) -> _Checked:
    def build() -> _Checked:
        has_tensors = any(tensor is not None for tensor in tensors_of(options))
        call = op.prepare(operands, options) if peers is None else None
        return _Checked(without_tensors(options), has_tensors, call)

    return TABLES.get(key, build, prepared=True)


def _check_attention(operands: Tensors, _: None, request: Request) -> Options:
    q, k, v = operands
    attention_checks.qkv(q, k, v, request.packed)
    if request.shard_sizes is not None:
        attention_checks.same_grid(q, k, "shard_sizes")
    layout = HeadLayout(q.shape[-2], k.shape[-2], q.shape[-1])
    options = options_of(request, operands, q.shape[1:-2], layout)
    if because := needs_one_grid(options, max(q.dim(), k.dim()) - 3):
        attention_checks.same_grid(q, k, because)
    if request.parallel is not None and request.parallel.dim > k.dim() - 3:
        raise ValueError(f"k {tuple(k.shape)} has no grid axis {request.parallel.dim} to shard")
    return options


def _check_block(operands: Tensors, heads: int, request: Request) -> Options:
    layout = attention_checks.stream("x", "", operands, heads, request.num_kv_heads)
    return options_of(request, operands, operands[0].shape[1:-1], layout)


def _check_joint(operands: Tensors, heads: int, request: Request) -> Options:
    own, others = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    x, context = own[0], others[0]
    layout = attention_checks.stream("x", "", own, heads, request.num_kv_heads)
    checks.tensor("context", context, x)
    attention_checks.two_streams(x, context)
    other = attention_checks.stream("context", "context_", others, heads, request.num_kv_heads)
    if other.head_dim != layout.head_dim:
        raise ValueError(
            f"context_qkv_weight must give heads of {layout.head_dim}, got {other.head_dim}"
        )
    return options_of(request, operands, (x.shape[1] + context.shape[1],), layout)
