"""A `Rule` as arguments of `seqfuse.attention`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqfuse.integrations.transformers.rule import OPEN, Rule, same_run
from seqfuse.layout.sparse.boxes import Sliding
from seqfuse.layout.sparse.given import Packed


class Plan(NamedTuple):
    """How every layer with one mask attends.

    Args:
        keys: which keys and values to pass, if not all. The other fields count only those.
        causal, key_lengths: as in `seqfuse.attention`.
        pattern: the same. With `Packed`, the samples are first laid end to end.
        allowed: a boolean `bias`.
    """

    keys: slice | Tensor | None = None
    causal: bool = False
    pattern: Sliding | Packed | None = None
    key_lengths: Tensor | None = None
    allowed: Tensor | None = None


def plan_of(rule: Rule, queries: int, keys: int, may_read: bool, has_bias: bool) -> Plan:
    """The cheapest way to attend by `rule`.

    Args:
        may_read: whether values may be copied to the host. That happens once at most.
        has_bias: whether the layer adds a tensor of its own to the scores.
    """
    if rule.runs is not None:
        runs = rule.runs
        lengths = _run_lengths(runs, may_read)
        rule = rule._replace(runs=None)
        if not may_read or len(lengths) > len(runs):
            return _packed(rule, runs, lengths, has_bias)
        may_read = False
    plan = Plan(allowed=rule.pairs)
    if may_read:
        plan, keys = _cut(plan, rule, queries, keys)
    elif rule.filled is not None:
        plan = _uncut(rule, rule.filled, queries, keys)
        if queries == 1:
            return plan
    elif rule.real is not None:
        plan = plan._replace(allowed=_both(plan.allowed, rule.real[:, None, None]))

    left = OPEN if rule.left >= keys - 1 else rule.left
    right = OPEN if rule.right >= queries - 1 else rule.right
    if left == OPEN and right == OPEN:
        return plan
    if left == OPEN and right == 0 and queries == keys:
        return plan._replace(causal=True)
    return plan._replace(pattern=Sliding(left, right))  # aligned bottom-right, unlike `causal`


def _both(one: Tensor | None, other: Tensor) -> Tensor:
    """What two boolean masks allow."""
    return other if one is None else one & other


def _cut(plan: Plan, rule: Rule, queries: int, keys: int) -> tuple[Plan, int]:
    """Leave out the keys that no query sees, and choose the padding's form. Counts the others."""
    wanted = [] if rule.filled is None else [rule.filled[None]]
    if rule.real is not None:
        real = rule.real
        if rule.filled is not None:
            real = real & (torch.arange(keys, device=real.device) < rule.filled)
        counts = real.sum(1)
        has_gaps = (real[:, 1:] > real[:, :-1]).any()  # a token after padding
        wanted += [counts.min()[None], has_gaps[None]]
    read = torch.cat(wanted).tolist() if wanted else []

    end = keys if rule.filled is None else read.pop(0)
    start = 0 if rule.left == OPEN else max(0, end - queries - rule.left)
    if end - start < keys:
        plan = plan._replace(keys=slice(start, end))
    if rule.real is not None:
        shortest, gaps = read
        if gaps:
            plan = plan._replace(allowed=_both(plan.allowed, real[:, None, None, start:end]))
        elif shortest < end:
            plan = plan._replace(key_lengths=(counts - start).clamp(min=0))
    return plan, end - start


def _uncut(rule: Rule, filled: Tensor, queries: int, keys: int) -> Plan:
    """A static cache whose length stays on the device, so that one graph serves every step."""
    place = torch.arange(keys, device=filled.device)
    if queries == 1:
        seen = rule.real
        if rule.left != OPEN:
            seen = _both(seen, (place >= filled - 1 - rule.left)[None])
        allowed = None if seen is None else seen[:, None, None]
        return Plan(key_lengths=filled[None], allowed=allowed)
    order = (place + filled) % keys  # the empty slots first, so the last query is on the last key
    seen = _both(None if rule.real is None else rule.real[:, order], (order < filled)[None])
    return Plan(keys=order, allowed=seen[:, None, None])


def _run_lengths(runs: Tensor, may_read: bool) -> Tensor:
    """Of the packed sequences, sample after sample. Unread, zeros fill it up to one per token."""
    begins = F.pad(runs[:, 1:] != runs[:, :-1], (1, 0), value=True).flatten()
    numbers = begins.cumsum(0) - 1
    lengths = torch.zeros_like(numbers).scatter_add(0, numbers, torch.ones_like(numbers))
    if not may_read:
        return lengths
    lengths = lengths.cpu()
    return lengths[lengths > 0]


def _packed(rule: Rule, runs: Tensor, lengths: Tensor, has_bias: bool) -> Plan:
    """Packed sequences, under the rest of `rule`. There are as many keys as queries."""
    tokens = runs.shape[1]
    left, right = (OPEN if side >= tokens - 1 else side for side in (rule.left, rule.right))
    is_plain = left == OPEN and (right == OPEN or right == 0)
    if is_plain and rule.pairs is None and not has_bias:
        allowed = None if rule.real is None else rule.real.reshape(1, 1, 1, -1)
        return Plan(causal=right == 0, pattern=Packed(lengths), allowed=allowed)
    if is_plain or rule.pairs is not None or rule.left == OPEN or rule.right == OPEN:
        return Plan(allowed=rule.dense(tokens, tokens, runs.device) & same_run(runs))
    left, right = min(rule.left, tokens - 1), min(rule.right, tokens - 1)
    return Plan(pattern=Sliding(left, right), allowed=_same_run_near(runs, rule.real, left, right))


def _same_run_near(runs: Tensor, real: Tensor | None, left: int, right: int) -> Tensor:
    """`same_run` for the real keys within a sliding window, in one byte for each such pair.

    Rows overlap in memory. So the entries outside the window are arbitrary, and `Sliding` must
    hide them.
    """
    (samples, tokens), width = runs.shape, left + 1 + right
    of_keys = runs if real is None else runs.masked_fill(~real, -1)
    near = F.pad(of_keys, (left, right), value=-1).unfold(1, width, 1)  # [B, L, width]
    band = (near == runs[:, :, None]).contiguous()  # query i has key j at j - i + left
    return band.as_strided((samples, 1, tokens, tokens), (tokens * width, 0, width - 1, 1), left)
