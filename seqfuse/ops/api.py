"""`attention` and `attention_block`: check the arguments once, then call the op."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import peers_of, raising_together
from seqfuse.comm.group import SequenceParallel
from seqfuse.comm.spread import Spread, is_dtensor
from seqfuse.layout.rope import Rope
from seqfuse.ops import attention_op, block_op, checks
from seqfuse.ops.autocast import autocast
from seqfuse.ops.backends import selection
from seqfuse.ops.options import Extras, Options
from seqfuse.ops.records import replaced
from seqfuse.ops.seed import draw_seed


class Request(NamedTuple):
    """The keyword arguments of a call, as the user gave them."""

    window: Sequence[int] | None = None
    shift: Sequence[int] | None = None
    causal: bool = False
    scale: float | None = None
    bias: Tensor | None = None
    key_lengths: Tensor | Sequence[int] | None = None
    rope: Rope | None = None
    dropout_p: float = 0.0
    parallel: SequenceParallel | None = None
    shard_sizes: Sequence[int] | None = None
    replicated: Sequence[int] = (0, 0)
    return_lse: bool = False
    q_norm_weight: Tensor | None = None
    k_norm_weight: Tensor | None = None
    norm_eps: float = 1e-6
    packed: bool = False

    @property
    def peers(self) -> str | None:
        """The group whose ranks will wait for this one's sizes, if any."""
        if isinstance(self.parallel, SequenceParallel):
            return peers_of(self.parallel.group_name, self.shard_sizes)
        return None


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
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention within the windows of a token grid.

    Args:
        q: `[B, *grid, heads, D]`.
        k, v: like `q`, with as many heads or a divisor of that. Without `window` and `rope` they
            may have any length.
        window: a size for each grid axis, or -1 for all of it. Coordinate c is in window
            `(c + shift) // size`; nothing wraps around. None is full attention.
        causal: a query sees the keys up to its own place in its window, in row-major order.
        scale: of the scores; `D ** -0.5` by default.
        bias: broadcastable to `[B, heads, Lq, Lk]` over the flattened grids. Boolean (True is
            attend), or added to the scores. Not with a window.
        key_lengths: `[B]`; each sample attends to that many of its first keys. Not with a window.
        rope: tables over the global grid that rotate q and k.
        return_lse: also return the log-sum-exp of the scores, `[B, *grid, heads]`.
        parallel: q, k and v are this rank's shards. `bias`, `key_lengths` and `rope` still
            describe the whole sequence. For DTensors it follows from their placements, which the
            result gets too.
        shard_sizes: every rank's length along `parallel.dim`. Saves exchanging them.
        replicated: on a 1-D grid without a window, every rank holds these many tokens before
            and after its shard, such as text. The sequence is `[front, *shards, back]`, and
            `shard_sizes` leaves them out. Their gradient is complete once summed over the ranks.

    Returns:
        A tensor shaped like `q`. A query with no key gives zeros, and a log-sum-exp of -inf.

    Example:
        >>> q = k = v = torch.randn(2, 4, 16, 16, 8, 72)  # [B, T, H, W, heads, D]
        >>> attention(q, k, v, window=(-1, 8, 8)).shape
        torch.Size([2, 4, 16, 16, 8, 72])
    """
    request = Request(
        window, shift, causal, scale, bias, key_lengths, rope, dropout_p,
        parallel, shard_sizes, replicated, return_lse,
    )  # fmt: skip
    out, lse = attend(q, k, v, request)
    return (out, lse) if return_lse else out


def attention_block(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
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
    norm_eps: float = 1e-6,
    rope: Rope | None = None,
    dropout_p: float = 0.0,
    parallel: SequenceParallel | None = None,
    shard_sizes: Sequence[int] | None = None,
    replicated: Sequence[int] = (0, 0),
) -> Tensor:
    """A whole self-attention layer: QKV projection, QK RMSNorm, RoPE, attention, output projection.

    Args:
        x: `[B, *grid, C]`.
        qkv_weight: `[3·num_heads·D, C]`: the rows of q, then k, then v, each head by head.
        out_weight: `[outputs, num_heads·D]`.
        q_norm_weight, k_norm_weight: `[D]`, shared by the heads. None is no norm.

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
        parallel, shard_sizes, replicated, False, q_norm_weight, k_norm_weight, norm_eps,
    )  # fmt: skip
    return attend_block(x, (qkv_weight, qkv_bias), (out_weight, out_bias), num_heads, request)


def attend(q: Tensor, k: Tensor, v: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    """`attention` with its options as one value. The log-sum-exp is filled only if requested."""
    if is_dtensor(q):
        spread, request = unwrap("q", q, q.dim() - 2, request, k)
        results = attend(spread.local("q", q), spread.local("k", k), spread.local("v", v), request)
        return spread.wrap(results[0]), spread.wrap(results[1])
    with raising_together(request.peers):
        q, k, v = autocast(q), autocast(k), autocast(v)
        checks.qkv(q, k, v, request.packed)
        for name in ("window", "rope", "shard_sizes"):
            if getattr(request, name) is not None:
                checks.same_grid(q, k, name)
        if request.replicated not in ((0, 0), [0, 0]):
            checks.same_grid(q, k, "replicated")
        heads, head_dim = q.shape[-2:]
        if request.rope is not None:
            checks.rope(request.rope, q, head_dim, shared_keys=k.shape[-2] != heads)
        extras, options = _checked(request, (q, k, v), q.shape[1:-2], heads, head_dim)
        if request.parallel is not None and request.parallel.dim > k.dim() - 3:
            raise ValueError(f"k {tuple(k.shape)} has no grid axis {request.parallel.dim} to shard")
    out, lse = attention_op.OP((q, k, v), extras, options)[:2]
    return out, lse


def attend_block(
    x: Tensor,
    qkv: tuple[Tensor, Tensor | None],
    out: tuple[Tensor, Tensor | None],
    heads: int,
    request: Request,
) -> Tensor:
    """`attention_block` with its options as one value, and each layer as (weight, bias)."""
    if is_dtensor(x):
        spread, request = unwrap("x", x, x.dim() - 1, request)
        qkv = spread.whole("qkv_weight", qkv[0]), spread.whole("qkv_bias", qkv[1])
        out = spread.whole("out_weight", out[0]), spread.whole("out_bias", out[1])
        return spread.wrap(attend_block(spread.local("x", x), qkv, out, heads, request))
    with raising_together(request.peers):
        x = autocast(x)
        qkv, out = (autocast(qkv[0]), autocast(qkv[1])), (autocast(out[0]), autocast(out[1]))
        checks.tokens("x", x)
        checks.positive_int("num_heads", heads)
        checks.layer("qkv", *qkv, x.shape[-1], x)
        if qkv[0].shape[0] % (3 * heads):
            raise ValueError(
                f"3·num_heads = {3 * heads} must divide the {qkv[0].shape[0]} rows of qkv_weight"
            )
        head_dim = qkv[0].shape[0] // (3 * heads)
        checks.layer("out", *out, heads * head_dim, x)
        if request.rope is not None:
            checks.rope(request.rope, x, head_dim, shared_keys=False)
        extras, options = _checked(request, (x, *qkv, *out), x.shape[1:-1], heads, head_dim)
    return block_op.OP((x, *qkv, *out), extras, options)[0]


def unwrap(
    name: str, x: Tensor, axes: int, request: Request, keys: object = None
) -> tuple[Spread, Request]:
    """How the DTensor `x` lies on its mesh, and the request for its local shard.

    Its first `axes` are the batch and the grid. All ranks see the same placements, so all raise.
    """
    checks.parallel_type(request.parallel)
    spread = Spread.of(name, x, range(axes))
    parallel, sizes = spread.sharding(request.parallel)
    if request.replicated not in ((0, 0), [0, 0]):
        raise ValueError(f"a DTensor has no replicated tokens, got {request.replicated!r}")
    if request.shard_sizes is not None and tuple(request.shard_sizes) != sizes:
        raise ValueError(f"shard_sizes must be the DTensor's {sizes}, got {request.shard_sizes}")
    own_keys = isinstance(keys, Tensor) and keys.shape[:axes] != x.shape[:axes]
    return spread, replaced(
        request,
        parallel=parallel,
        shard_sizes=None if own_keys else sizes,
        bias=spread.whole("bias", request.bias),
        q_norm_weight=spread.whole("q_norm_weight", request.q_norm_weight),
        k_norm_weight=spread.whole("k_norm_weight", request.k_norm_weight),
    )


def _checked(
    request: Request,
    operands: tuple[Tensor, *tuple[Tensor | None, ...]],
    grid: Sequence[int],
    heads: int,
    head_dim: int,
) -> tuple[Extras, Options]:
    like, parallel, rope = operands[0], request.parallel, request.rope
    checks.window(request.window, request.shift, len(grid))
    checks.flag("causal", request.causal)
    checks.flag("return_lse", request.return_lse)
    dropout_p = checks.number("dropout_p", request.dropout_p, 0, 1)
    for name in ("bias", "key_lengths"):
        if request.window is not None and getattr(request, name) is not None:
            raise ValueError(f"{name} indexes the whole sequence, and cannot be used with a window")
    for name in ("q_norm_weight", "k_norm_weight"):
        if (weight := getattr(request, name)) is not None:
            checks.tensor(name, weight, like, same_dtype=False)
            checks.shaped(name, weight, (head_dim,))
    front, back = checks.replicated(request.replicated, grid, request.window)
    bias = None if request.bias is None else checks.bias(request.bias, like)
    lengths = request.key_lengths
    learned = (*operands, request.q_norm_weight, request.k_norm_weight, bias)
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in learned)
    group = checks.sharding(parallel, request.shard_sizes, grid, front + back)
    scale = None if request.scale is None else checks.number("scale", request.scale)
    varying_scale = _varying(scale)
    options = Options(
        heads=heads,
        window=checks.frozen(request.window),
        shift=checks.frozen(request.shift),
        causal=request.causal,
        scale=scale if varying_scale is None else None,
        norm_eps=checks.number("norm_eps", request.norm_eps, 0),
        halves=rope is not None and rope.pairs == "halves",
        packed=request.packed,
        dropout_p=dropout_p,
        return_lse=request.return_lse,
        group=group,
        dim=1 if parallel is None else parallel.dim,
        strategy="auto" if parallel is None else parallel.strategy,
        chunks=None if parallel is None else parallel.chunks,
        shard_sizes=checks.frozen(request.shard_sizes),
        backend=selection.requested(),
        save=training or torch.compiler.is_exporting(),
        front=front,
        back=back,
        varying_scale=varying_scale,
    )
    extras = Extras(
        q_norm=request.q_norm_weight,
        k_norm=request.k_norm_weight,
        bias=bias,
        cos=None if rope is None else rope.cos,
        sin=None if rope is None else rope.sin,
        key_lengths=None if lengths is None else checks.lengths("key_lengths", lengths, like),
        # Drawn out here: torch.compile would merge two equal ops that drew it themselves.
        seed=draw_seed(like.device) if dropout_p > 0 else None,
    )
    return extras, options


def _varying(value: float | None) -> Tensor | None:
    """`value` as a tensor, once the compiler has seen it change. It would recompile for each float
    that it has to pass to an op."""
    if value is None or not torch.compiler.is_dynamo_compiling():
        return None
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if has_static_value(value):
        return None
    return torch.ones((), dtype=torch.float64, device="cpu") * value
