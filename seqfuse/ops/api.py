"""`attention` and `attention_block`: check the arguments once, then call the op."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import peers_of, raising_together
from seqfuse.comm.dtensor import DTensorLayout
from seqfuse.comm.group import SequenceParallel
from seqfuse.core import checks
from seqfuse.core.autocast import NO_CONTEXT, autocast_all, without_autocast
from seqfuse.core.records import replaced
from seqfuse.core.tensors import is_dtensor
from seqfuse.core.torch_internals import any_autocast_enabled, below_autograd, is_exporting
from seqfuse.layout import cache
from seqfuse.layout.rope import Rope
from seqfuse.ops import attention_checks, attention_op, block_op, eager
from seqfuse.ops.backends import selection
from seqfuse.ops.call import Call
from seqfuse.ops.library import AttentionOp, Tensors
from seqfuse.ops.options import Options, tensors_of, without_tensors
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
    softcap: float | None = None
    packed: bool = False
    any_strides: bool = False  # whether the result need not be contiguous
    unfused: str | None = None  # why a module runs its projections itself, for `explain`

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
    softcap: float | None = None,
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
        softcap: t > 0 makes a score `t·tanh(scale·q·k / t)`, before the bias and the masks.

    Returns:
        A tensor shaped like `q`. A query with no key gives zeros, and a log-sum-exp of -inf.

    Example:
        >>> q = k = v = torch.randn(2, 4, 16, 16, 8, 72)  # [B, T, H, W, heads, D]
        >>> attention(q, k, v, window=(-1, 8, 8)).shape
        torch.Size([2, 4, 16, 16, 8, 72])
    """
    request = Request(
        window, shift, causal, scale, bias, key_lengths, rope, dropout_p,
        parallel, shard_sizes, replicated, return_lse, softcap=softcap,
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
    softcap: float | None = None,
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
        parallel, shard_sizes, replicated, False, q_norm_weight, k_norm_weight, norm_eps, softcap,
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


def attend_block(
    x: Tensor,
    qkv: tuple[Tensor, Tensor | None],
    out: tuple[Tensor, Tensor | None],
    heads: int,
    request: Request,
) -> Tensor:
    """`attention_block` with its options as one value, and each layer as (weight, bias)."""
    if is_dtensor(x):
        layout, request = unwrap("x", x, x.dim() - 1, request)
        qkv = layout.whole("qkv_weight", qkv[0]), layout.whole("qkv_bias", qkv[1])
        out = layout.whole("out_weight", out[0]), layout.whole("out_bias", out[1])
        return layout.wrap(attend_block(layout.local("x", x), qkv, out, heads, request))
    return _run(block_op.OP, _check_block, (x, *qkv, *out), heads, request)[0]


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

    known: _Checked | None = cache.TABLES.find(key)
    if known is None:
        with raising_together(peers):
            options = check(operands, heads, request)
        known = _remember(key, op, operands, options, peers)
    elif known.has_tensors:
        with raising_together(peers):
            options = known.options._replace(**_option_tensors(request, operands[0]))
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

    return cache.TABLES.get(key, build, prepared=True)


def _check_attention(operands: Tensors, _: None, request: Request) -> Options:
    q, k, v = operands
    attention_checks.qkv(q, k, v, request.packed)
    for name in ("window", "rope", "shard_sizes"):
        if getattr(request, name) is not None:
            attention_checks.same_grid(q, k, name)
    if request.replicated not in ((0, 0), [0, 0]):
        attention_checks.same_grid(q, k, "replicated")
    heads, head_dim = q.shape[-2:]
    if request.rope is not None:
        attention_checks.rope(request.rope, q, head_dim, shared_keys=k.shape[-2] != heads)
    options = _options(request, operands, q.shape[1:-2], heads, head_dim)
    if request.parallel is not None and request.parallel.dim > k.dim() - 3:
        raise ValueError(f"k {tuple(k.shape)} has no grid axis {request.parallel.dim} to shard")
    return options


def _check_block(operands: Tensors, heads: int, request: Request) -> Options:
    x, qkv_weight, qkv_bias, out_weight, out_bias = operands
    attention_checks.tokens("x", x)
    checks.positive_int("num_heads", heads)
    attention_checks.layer("qkv", qkv_weight, qkv_bias, x.shape[-1], x)
    if qkv_weight.shape[0] % (3 * heads):
        raise ValueError(
            f"3·num_heads = {3 * heads} must divide the {qkv_weight.shape[0]} rows of qkv_weight"
        )
    head_dim = qkv_weight.shape[0] // (3 * heads)
    attention_checks.layer("out", out_weight, out_bias, heads * head_dim, x)
    if request.rope is not None:
        attention_checks.rope(request.rope, x, head_dim, shared_keys=False)
    return _options(request, operands, x.shape[1:-1], heads, head_dim)


def unwrap(
    name: str, x: Tensor, axes: int, request: Request, keys: object = None
) -> tuple[DTensorLayout, Request]:
    """How the DTensor `x` lies on its mesh, and the request for its local shard.

    Its first `axes` are the batch and the grid. All ranks see the same placements, so all raise.
    """
    attention_checks.parallel_type(request.parallel)
    layout = DTensorLayout.of(name, x, range(axes))
    parallel, sizes = layout.sharding(request.parallel)
    if request.replicated not in ((0, 0), [0, 0]):
        raise ValueError(f"a DTensor has no replicated tokens, got {request.replicated!r}")
    if request.shard_sizes is not None and tuple(request.shard_sizes) != sizes:
        raise ValueError(f"shard_sizes must be the DTensor's {sizes}, got {request.shard_sizes}")
    own_keys = isinstance(keys, Tensor) and keys.shape[:axes] != x.shape[:axes]
    return layout, replaced(
        request,
        parallel=parallel,
        shard_sizes=None if own_keys else sizes,
        bias=layout.whole("bias", request.bias),
        q_norm_weight=layout.whole("q_norm_weight", request.q_norm_weight),
        k_norm_weight=layout.whole("k_norm_weight", request.k_norm_weight),
    )


def _options(
    request: Request,
    operands: Tensors,
    grid: Sequence[int],
    heads: int,
    head_dim: int,
) -> Options:
    """Check the options that both ops share."""
    like, parallel, rope = operands[0], request.parallel, request.rope
    attention_checks.window(request.window, request.shift, len(grid))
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
    front, back = attention_checks.replicated(request.replicated, grid, request.window)
    if request.bias is not None:
        attention_checks.bias(request.bias, like)
    learned = (*operands, request.q_norm_weight, request.k_norm_weight, request.bias)
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in learned)
    group = attention_checks.sharding(parallel, request.shard_sizes, grid, front + back)
    scale = None if request.scale is None else checks.varying_number("scale", request.scale)
    varying_scale = _varying(scale)
    return Options(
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
        strategy="auto" if parallel is None else parallel.strategy_name,
        chunks=None if parallel is None else parallel.chunks,
        shard_sizes=checks.frozen(request.shard_sizes),
        backend=selection.requested(),
        save=training or is_exporting(),
        front=front,
        back=back,
        varying_scale=varying_scale,
        unfused=request.unfused,
        softcap=checked_softcap(request.softcap),
        **_option_tensors(request, like),
    )


def checked_softcap(value: float | None) -> float | None:
    """`value` as a float. Kernels divide by it in float32, so it must lie well within that."""
    return None if value is None else checks.number("softcap", value, 1e-30, 1e30)


def _option_tensors(request: Request, like: Tensor) -> dict[str, Any]:
    """The options that are tensors, by name. A repeated call makes these anew, and no others."""
    bias, rope, lengths = request.bias, request.rope, request.key_lengths
    return {
        "q_norm": request.q_norm_weight,
        "k_norm": request.k_norm_weight,
        "bias": bias if bias is None or bias.dim() == 4 else bias[(None,) * (4 - bias.dim())],
        "cos": None if rope is None else rope.cos,
        "sin": None if rope is None else rope.sin,
        "key_lengths": None
        if lengths is None
        else attention_checks.lengths("key_lengths", lengths, like),
        # Drawn out here: torch.compile would merge two equal ops that drew it themselves.
        "seed": draw_seed(like.device) if checks.constant(request.dropout_p) > 0 else None,
    }


def _varying(value: float | None) -> Tensor | None:
    """`value` as a tensor, once the compiler has seen it change; otherwise None.

    The compiler would compile again for each float that it has to pass to an op.
    """
    if value is None or not torch.compiler.is_dynamo_compiling():
        return None
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if has_static_value(value):
        return None
    return torch.ones((), dtype=torch.float64, device="cpu") * value
