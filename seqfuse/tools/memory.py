"""The bytes that a rank holds under a plan. Temporaries and the allocator's slack are left out."""

from typing import NamedTuple

from seqfuse.comm.plans.geometry import Geometry
from seqfuse.comm.plans.plan import Plan
from seqfuse.comm.plans.windows import WindowsPlan
from seqfuse.tools.models import Model


class Memory(NamedTuple):
    """Bytes, each on the rank where it is largest. The last two need a model."""

    saved: int  # see `saved`
    buffers: int  # see `buffers`
    inference: int | None  # the weights, and the larger of one attention and one feed-forward
    training: int | None  # the weights, what all those layers save, and one layer's buffers


def of_plan(plan: Plan, model: Model | None) -> Memory:
    kept, exchanged = saved(plan), buffers(plan)
    if model is None:
        return Memory(max(kept), max(exchanged), None, None)
    hidden, fixed = feed_forward(model, plan.geometry), weights(model, plan.geometry)
    attending = map(sum, zip(saved(plan, training=False), exchanged, strict=True))
    by_rank = zip(kept, hidden, exchanged, strict=True)
    training = max(model.layers * (own + wide) + passing for own, wide, passing in by_rank)
    return Memory(max(kept), max(exchanged), fixed + max(*attending, *hidden), fixed + training)


def saved(plan: Plan, training: bool = True) -> list[int]:
    """For each rank, what one call keeps for backward: a layer's input too, but no parameter.

    Without `training` it is what the call works in, and frees when it returns.
    """
    geometry, found = plan.geometry, []
    (q, k, _), x = geometry.head_layout.widths, geometry.widths[0] if geometry.widths else 0
    for rank, tokens in enumerate(_tokens(geometry)):
        if _stays(plan):  # q, k, v, the output and the log-sum-exp of its own tokens
            activations, statistics = (training * tokens * n for n in (2 * (q + k), geometry.heads))
        else:
            activations, statistics = map(sum, plan.saved_sizes(rank, training))
        elements = tokens * x + activations
        found.append(elements * geometry.itemsize + statistics * max(4, geometry.itemsize))
    return found


def buffers(plan: Plan) -> list[int]:
    """For each rank, what forward's exchanges send from and receive into, beyond what is saved."""
    geometry = plan.geometry
    if _stays(plan):
        return [0] * geometry.ranks
    return [n * geometry.samples * geometry.itemsize for n in plan.buffers().tolist()]


def weights(model: Model, geometry: Geometry) -> int:
    """Sequence parallelism shards no weight, so every rank holds them all."""
    return model.transformers * model.parameters * geometry.itemsize


def feed_forward(model: Model, geometry: Geometry) -> list[int]:
    """For each rank, the input of one feed-forward's second linear layer."""
    return [tokens * model.feed_forward * geometry.itemsize for tokens in _tokens(geometry)]


def shard_sizes(geometry: Geometry) -> list[int]:
    """As a call is given them: without the replicated tokens."""
    sizes, (front, back) = list(geometry.grid.shards), geometry.replicated
    sizes[0] -= front
    sizes[-1] -= back
    return sizes


def _tokens(geometry: Geometry) -> list[int]:
    """How many tokens each rank holds of all samples, the replicated ones included."""
    (front, back), last = geometry.replicated, geometry.ranks - 1
    return [
        geometry.samples * (tokens + front * (rank > 0) + back * (rank < last))
        for rank, tokens in enumerate(geometry.grid.shard_tokens)
    ]


def _stays(plan: Plan) -> bool:
    """Whether each rank runs the single-device layer on its own shard."""
    return plan.geometry.ranks == 1 or (isinstance(plan, WindowsPlan) and not plan.moves)
