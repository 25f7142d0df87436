"""Which ranks will join a backward pass. The others are told in forward, with the sizes.

A rank under `no_grad`, or with nothing to learn, never starts backward. Forward works all the same,
but a backward that communicates would pair its messages with that rank's next forward.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def learning(tensors: Iterable[Tensor | None]) -> int:
    """A number with a bit for each of `tensors` that backward will reach; 0 if it reaches none."""
    if not torch.is_grad_enabled():
        return 0
    bits = {1 << i % 63 for i, t in enumerate(tensors) if t is not None and t.requires_grad}
    return sum(bits)


def require_all(joins: Sequence[int]) -> None:
    """Raise unless every rank joins a backward. `joins` has a truth value for each."""
    if absent := [str(rank) for rank, joining in enumerate(joins) if not joining]:
        raise RuntimeError(
            f"backward needs every rank of the group, but rank {', '.join(absent)} will not join: "
            "it ran forward under no_grad, or with nothing that requires a gradient"
        )


def guarded(result: Tensor, joins: Sequence[int]) -> Tensor:
    """`result`, whose backward raises before it communicates unless every rank joins."""
    if result.requires_grad and not all(joins):
        result.register_hook(lambda _: require_all(joins))
    return result
