"""A call's keyword arguments as one value, and their way into the `Options` of an op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import peers_of
from seqfuse.comm.dtensor import DTensorLayout
from seqfuse.comm.group import SequenceParallel
from seqfuse.core import checks
from seqfuse.core.records import replaced
from seqfuse.core.torch_internals import is_exporting
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.qk_norm import QKNorm
from seqfuse.layout.rope import Rope
from seqfuse.layout.sparse import rules
from seqfuse.layout.sparse.boxes import Neighborhood, Sliding
from seqfuse.layout.sparse.given import Packed
from seqfuse.layout.sparse.rules import UserPattern
from seqfuse.ops import attention_checks, pattern_checks
from seqfuse.ops.backends import selection
from seqfuse.ops.kv_cache import KVCache
from seqfuse.ops.options import Options
from seqfuse.ops.seed import draw_seed

NORM_EPS = 1e-6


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
    norm_eps: float = NORM_EPS
    softcap: float | None = None
    qk_norm: QKNorm | None = None
    num_kv_heads: int | None = None
    pattern: UserPattern | None = None
    grid: Sequence[int] | None = None
    relative_bias: Tensor | None = None
    cache: KVCache | None = None
    joint: bool = False  # whether the replicated tokens are a stream of their own
    context_norm: QKNorm | None = None  # of that stream, with the kind and eps of `qk_norm`
    packed: bool = False
    any_strides: bool = False  # whether the result need not be contiguous
    unfused: str | None = None  # why a module runs its projections itself, for `explain`
    backend: str | None = None  # in place of the one that `use_backend` has chosen
    seed_offset: int = 0  # tells the dropout masks of equally seeded ranks apart

    @property
    def peers(self) -> str | None:
        """The group whose ranks will wait for this one's sizes, if any."""
        if isinstance(self.parallel, SequenceParallel):
            return peers_of(self.parallel.group_name, self.shard_sizes)
        return None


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
        relative_bias=layout.whole("relative_bias", request.relative_bias),
        qk_norm=_whole_norm(layout, request.qk_norm),
    )


def _whole_norm(layout: DTensorLayout, norm: Any) -> Any:
    if not isinstance(norm, QKNorm):
        return norm
    names = "q_weight", "k_weight", "q_bias", "k_bias"
    tensors = {name: layout.whole(f"qk_norm.{name}", getattr(norm, name)) for name in names}
    return QKNorm(**tensors, kind=norm.kind, eps=norm.eps)


def options_of(
    request: Request, operands: Sequence[Any], grid: Sequence[int], layout: HeadLayout
) -> Options:
    """Check the options that all ops share. `grid` is this rank's."""
    like, parallel, rope = operands[0], request.parallel, request.rope
    whole = None if request.grid is None else pattern_checks.grid(request.grid, grid)
    axes = len(grid if whole is None else whole)
    attention_checks.window(request.window, request.shift, axes)
    checks.flag("causal", request.causal)
    checks.flag("return_lse", request.return_lse)
    dropout_p = checks.number("dropout_p", request.dropout_p, 0, 1)
    pattern_checks.pattern(request.pattern, axes, like, layout.heads)
    pattern_checks.relative_bias(request.relative_bias, axes, like, layout.heads)
    if rope is not None:
        attention_checks.rope(rope, like, layout.head_dim, shared_keys=layout.q_per_kv > 1)
    centred, norm_eps = _checked_norms(request, like, layout)
    front, back = attention_checks.replicated(request.replicated, grid)
    _check_combinations(request, request.joint or front != 0 or back != 0)
    if request.bias is not None:
        attention_checks.bias(request.bias, like)
    learned = (*operands, *_norm_tensors(request).values(), request.bias, request.relative_bias)
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in learned)
    group = attention_checks.sharding(parallel, request.shard_sizes, grid, front + back)
    scale = None if request.scale is None else checks.varying_number("scale", request.scale)
    varying_scale = _varying(scale)
    return Options(
        heads=layout.heads,
        window=checks.frozen(request.window),
        shift=checks.frozen(request.shift),
        causal=request.causal,
        scale=scale if varying_scale is None else None,
        norm_eps=norm_eps,
        halves=rope is not None and rope.pairs == "halves",
        packed=request.packed,
        dropout_p=dropout_p,
        return_lse=request.return_lse,
        group=group,
        dim=1 if parallel is None else parallel.dim,
        strategy="auto" if parallel is None else parallel.strategy_name,
        chunks=None if parallel is None else parallel.chunks,
        shard_sizes=checks.frozen(request.shard_sizes),
        backend=request.backend or selection.requested(),
        save=training or is_exporting(),
        front=front,
        back=back,
        varying_scale=varying_scale,
        unfused=request.unfused,
        softcap=checked_softcap(request.softcap),
        centred=centred,
        joint=request.joint,
        rule=None if request.pattern is None else rules.text_of(request.pattern),
        grid=whole,
        **option_tensors(request, like),
    )


def _check_combinations(request: Request, has_ends: bool) -> None:
    """Refuse options that exclude each other. `has_ends` says if any tokens are replicated."""
    names = "pattern", "window", "bias", "key_lengths", "relative_bias", "cache"
    used = [name for name in names if getattr(request, name) is not None]
    used += ["causal"] if request.causal else []
    excluded = {}
    if request.cache is not None:
        if not isinstance(request.cache, KVCache):
            raise TypeError(f"cache must be a seqfuse.KVCache, got {type(request.cache).__name__}")
        if is_exporting():
            raise ValueError("cache cannot be exported: it lives in this process")
        excluded["cache"] = [name for name in used if name != "cache"] + ["replicated"] * has_ends
    if request.pattern is not None:
        packed = isinstance(request.pattern, Packed)
        excluded["pattern"] = ["window", *([] if packed else ["causal"])]
        if not isinstance(request.pattern, (Neighborhood, Sliding)):
            excluded["pattern"].append("relative_bias")
    ends = "the context" if request.joint else "replicated"
    if has_ends and request.grid is not None:
        excluded[f"{ends} with grid"] = ["causal"]
    elif has_ends:
        excluded[f"{ends} without grid"] = ["pattern", "window", "relative_bias"]
    for name, others in excluded.items():
        for other in others:
            if other in used or other == "replicated":
                raise ValueError(f"{name} cannot be used with {other}")


def _checked_norms(request: Request, like: Tensor, layout: HeadLayout) -> tuple[bool, float]:
    """Check the norm in either of its forms. Returns whether it is centred, and its epsilon."""
    norm, eps = request.qk_norm, checks.number("norm_eps", request.norm_eps, 0)
    shorthand = request.q_norm_weight, request.k_norm_weight
    given = shorthand[0] is not None or shorthand[1] is not None
    if norm is not None and (given or eps != checks.constant(NORM_EPS)):
        raise ValueError(
            "qk_norm cannot be used with q_norm_weight, k_norm_weight or norm_eps, which are its "
            "shorthand: give the weights and eps to QKNorm"
        )
    for name, weight, heads in zip(
        ("q_norm_weight", "k_norm_weight"), shorthand, layout[:2], strict=True
    ):
        attention_checks.norm_weight(name, weight, like, heads, layout.head_dim)
    attention_checks.qk_norm("qk_norm", norm, like, layout)
    attention_checks.qk_norm("the context's qk_norm", request.context_norm, like, layout)
    norm = request.context_norm if norm is None else norm
    return (False, eps) if norm is None else (norm.kind == "layer", checks.constant(norm.eps))


def _norm_tensors(request: Request) -> dict[str, Any]:
    """The norms' parameters, by the names of their options."""
    tensors = {"q_norm": request.q_norm_weight, "k_norm": request.k_norm_weight}
    for stream, norm in (("", request.qk_norm), ("context_", request.context_norm)):
        if norm is not None:
            tensors[f"{stream}q_norm"], tensors[f"{stream}q_norm_bias"] = norm.q_weight, norm.q_bias
            tensors[f"{stream}k_norm"], tensors[f"{stream}k_norm_bias"] = norm.k_weight, norm.k_bias
    return tensors


def checked_softcap(value: float | None) -> float | None:
    """`value` as a float. Kernels divide by it in float32, so it must lie well within that."""
    return None if value is None else checks.number("softcap", value, 1e-30, 1e30)


def option_tensors(request: Request, like: Tensor) -> dict[str, Any]:
    """The options that are tensors, by name. A repeated call makes these anew, and no others."""
    bias, rope, lengths = request.bias, request.rope, request.key_lengths
    indices, counts = rules.tensors_of(request.pattern)
    # Drawn out here: torch.compile would merge two equal ops that drew it themselves.
    seed = draw_seed(like.device) if checks.constant(request.dropout_p) > 0 else None
    return {
        **_norm_tensors(request),
        "indices": indices,
        "counts": counts,
        "relative_bias": request.relative_bias,
        "cache": None if request.cache is None else request.cache.handle,
        "bias": bias if bias is None or bias.dim() == 4 else bias[(None,) * (4 - bias.dim())],
        "cos": None if rope is None else rope.cos,
        "sin": None if rope is None else rope.sin,
        "key_lengths": None
        if lengths is None
        else attention_checks.lengths("key_lengths", lengths, like),
        "seed": seed ^ request.seed_offset if seed is not None and request.seed_offset else seed,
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
