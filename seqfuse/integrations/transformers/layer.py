"""The function that each attention layer of a model calls."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from seqfuse.integrations.transformers.mask import LazyMask
from seqfuse.integrations.transformers.plan import Plan, plan_of
from seqfuse.integrations.transformers.rule import OPEN, Rule
from seqfuse.layout.sparse.given import Packed, can_be_read
from seqfuse.ops.api import Request, attend

# Keywords that would change the result. Models also pass on many that are not meant for attention.
_REFUSED = {
    "output_attentions": "the attention weights are never built",
    "head_mask": "the attention weights are never built",
    "block_indices": "the model leaves its choice of blocks to a kernel of its own",
}


def layer_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """One layer's attention, as `AttentionInterface` calls it.

    Args:
        query: `[B, heads, Lq, D]`.
        key, value: `[B, key heads, Lk, D]`. The values may have another head size.
        attention_mask: from `create_mask`, or a boolean or additive tensor that broadcasts to
            `[B, heads, Lq, Lk]`. Only without one do `is_causal` and `sliding_window` count.
        position_bias: added to the scores.
        s_aux: `[heads]`, attention sinks: the score of one more key, whose value is zero.
        sinks: `[B, heads, Lq, 1]`, the same for each query.
        keywords: `cu_seq_lens_q` or `position_ids` mark packed sequences.

    Returns:
        `[B, Lq, heads, D]`, and None for the attention weights.
    """
    _refuse(module, attention_mask, keywords)
    samples = key.shape[0] if query.shape[0] == 1 else query.shape[0]  # learned queries are shared
    q, k, v = (t.expand(samples, -1, -1, -1).transpose(1, 2) for t in (query, key, value))
    mask, bias = attention_mask, position_bias
    if mask is not None and not _rule_applies(mask, q, k):
        dense = mask.entries() if isinstance(mask, LazyMask) else mask
        mask = None
        if dense.dtype == torch.bool:
            rule = Rule(pairs=dense)
        else:
            rule, bias = Rule(), dense if bias is None else bias + dense
    else:
        rule = mask.rule if isinstance(mask, LazyMask) else _unmasked_rule(module, keywords)
    plan = _plan(mask, rule, q, k.shape[1], bias is not None, keywords)

    head_dim = max(q.shape[3], v.shape[3])
    if s_aux is not None:
        sinks = s_aux.reshape(1, -1, 1, 1)
    request = Request(
        scale=q.shape[3] ** -0.5 if scaling is None else scaling,
        dropout_p=dropout,
        softcap=softcap,
        return_lse=sinks is not None,
    )
    q, k, v = (_widened(t, head_dim) for t in (q, k, v))
    out, lse = _attend_by(plan, q, k, v, bias, request)
    if sinks is not None:  # the share of the softmax that they leave to the keys
        share = torch.sigmoid(lse.reshape(*out.shape[:3], 1) - sinks.transpose(1, 2))
        out = (out * share).to(out.dtype)
    return out[..., : value.shape[3]].contiguous(), None


def _refuse(module: nn.Module, mask: object, keywords: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if keywords.get(name) is not None and keywords[name] is not False:
            raise NotImplementedError(
                f'attn_implementation="seqfuse" cannot take {name} in {type(module).__name__}: '
                f'{reason}. Use "eager"'
            )
    if keywords.get("indices") is not None and (mask is None or isinstance(mask, LazyMask)):
        raise NotImplementedError(
            f'attn_implementation="seqfuse" takes indices only with a dense mask that holds the '
            f'same choice of keys, and {type(module).__name__} gave none. Use "eager"'
        )
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(
            f'attention_mask must be a tensor under attn_implementation="seqfuse", '
            f"got {type(mask).__name__}"
        )


def _rule_applies(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    """Whether `mask` is lazy, and was made for these queries and keys, so none is broadcast."""
    if not isinstance(mask, LazyMask) or mask.built is not None:
        return False
    rule, (samples, _, queries, keys) = mask.rule, mask.shape
    only_padding = rule.left == OPEN and rule.right == OPEN and rule.runs is None
    return samples == q.shape[0] and keys == k.shape[1] and (only_padding or queries == q.shape[1])


def _unmasked_rule(module: nn.Module, keywords: dict[str, Any]) -> Rule:
    """What a layer without a mask says of itself. Its window counts the query's own key."""
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    if window is None:
        return Rule(OPEN, 0 if causal else OPEN)
    if not isinstance(window, int) or window < 1:
        raise ValueError(f"sliding_window must be a positive integer, got {window!r}")
    return Rule(window - 1, 0 if causal else window - 1)


def _plan(
    mask: Tensor | None, rule: Rule, q: Tensor, keys: int, has_bias: bool, keywords: dict[str, Any]
) -> Plan:
    """Layers share the plan of a lazy mask, so only the first may wait for the device."""
    samples, queries = q.shape[:2]
    offsets, positions = keywords.get("cu_seq_lens_q"), keywords.get("position_ids")
    may_read = isinstance(mask, LazyMask) and not is_tracing(q) and not q.is_meta
    # transformers looks for packing in the positions only without a cache. An empty one is no
    # reason to let sequences see each other, and models make one by default.
    if mask is None or not _may_be_packed(rule, positions, queries, keys):
        positions = None
    marker = positions if offsets is None else offsets
    if isinstance(mask, LazyMask) and may_read and mask.planned is not None:
        marked_by, plan = mask.planned
        if marked_by is marker and not (has_bias and isinstance(plan.pattern, Packed)):
            return plan

    rule = rule.to(q.device)
    if offsets is not None:
        _check_offsets(offsets, keywords.get("cu_seq_lens_k"), samples, queries, keys)
        tokens = torch.arange(samples * queries, device=q.device).view(samples, queries)
        runs = torch.bucketize(tokens, offsets.to(q.device, non_blocking=q.is_cuda), right=True)
        rule = rule._replace(runs=runs if rule.runs is None else runs + rule.runs, filled=None)
    elif positions is not None:
        runs = F.pad(positions.to(q.device).diff() != 1, (1, 0)).cumsum(1)
        rule = rule._replace(runs=runs.expand(samples, -1), filled=None)
    plan = plan_of(rule, queries, keys, may_read, has_bias)
    if isinstance(mask, LazyMask) and may_read:
        mask.planned = marker, plan
    return plan


def _may_be_packed(rule: Rule, positions: Tensor | None, queries: int, keys: int) -> bool:
    """Whether `positions` are those of a decoder's whole input, and nothing else masks it."""
    if positions is None or positions.dim() != 2 or rule.real is not None or rule.runs is not None:
        return False
    return rule.right == 0 and positions.shape[1] == queries and queries == keys and queries > 1


def _check_offsets(
    offsets: Tensor, key_offsets: Tensor | None, samples: int, queries: int, keys: int
) -> None:
    if queries != keys:
        raise NotImplementedError(
            f'attn_implementation="seqfuse" takes cu_seq_lens_q only with as many keys as queries, '
            f"so not with a static or filled cache; got {queries} queries and {keys} keys"
        )
    if key_offsets is not None and key_offsets is not offsets:
        problem = 'attn_implementation="seqfuse" needs cu_seq_lens_k to equal cu_seq_lens_q'
        can_compare = can_be_read(offsets) and can_be_read(key_offsets)
        if offsets.shape != key_offsets.shape or (can_compare and (offsets != key_offsets).any()):
            raise NotImplementedError(problem)
        torch._assert_async((offsets == key_offsets).all(), problem)
    if can_be_read(offsets):
        ends = offsets.tolist()
        if ends[:1] != [0] or ends[-1] != samples * queries or ends != sorted(ends):
            raise ValueError(
                f"cu_seq_lens_q must rise from 0 to the {samples * queries} tokens, got {ends}"
            )


def _widened(heads: Tensor, head_dim: int) -> Tensor:
    """seqfuse needs one head size, and channels of zeros change neither scores nor values."""
    return heads if heads.shape[3] == head_dim else F.pad(heads, (0, head_dim - heads.shape[3]))


def _attend_by(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, request: Request
) -> tuple[Tensor, Tensor]:
    """The output, shaped like `q`, and the log-sum-exp if `request` asks for it."""
    shape = q.shape
    if plan.keys is not None:
        k, v = k[:, plan.keys], v[:, plan.keys]
        bias = bias if bias is None or bias.shape[-1] == 1 else bias[..., plan.keys]
    if isinstance(plan.pattern, Packed):
        q, k, v = (t.flatten(0, 1)[None] for t in (q, k, v))
    if plan.allowed is not None:
        bias = plan.allowed if bias is None else torch.where(plan.allowed, bias, -torch.inf)
    lengths = None if plan.key_lengths is None else plan.key_lengths.expand(shape[0])
    request = request._replace(
        causal=plan.causal, pattern=plan.pattern, key_lengths=lengths, bias=bias
    )
    out, lse = attend(q, k, v, request)
    return out.reshape(shape), lse
