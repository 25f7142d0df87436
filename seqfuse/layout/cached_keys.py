"""The keys and values of earlier frames, as a backend gets them from a `KVCache`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class CachedKeys:
    """Tensors are `[2, B, tokens, heads, D]`: k after norm and RoPE, and v, in row-major order."""

    past: Sequence[Tensor]
    fresh: Tensor | None  # to be filled with this call's own; None in backward
    order: Tensor | None  # the rows of memory in row-major order; None if they lie so
    own_heads: Mapping[int, slice]  # where a chunk's heads lie here, by its first query head

    def for_heads(self, heads: slice) -> "CachedKeys":
        own = self.own_heads[heads.start] if heads.stop > heads.start else slice(0)
        past = [frames[:, :, :, own] for frames in self.past]
        return replace(
            self, past=past, fresh=None if self.fresh is None else self.fresh[:, :, :, own]
        )

    def joined(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The past keys and then `k`, and the same for `v`."""
        both = []
        for side, own in enumerate((k, v)):
            own = own if self.order is None else own[:, self.order]
            if self.fresh is not None:
                self.fresh[side] = own
            both.append(torch.cat([*(frames[side] for frames in self.past), own], 1))
        return both[0], both[1]

    def take_own(self, joined: Tensor, target: Tensor) -> None:
        """Fill `target` from the gradient of a `joined` tensor. The past takes none."""
        own = joined[:, joined.shape[1] - target.shape[1] :]
        target[:, slice(None) if self.order is None else self.order] = own
