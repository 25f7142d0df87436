"""A bias that depends only on how far a query is from a key, on each axis of the grid."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from seqfuse.layout.cache import cached, lasting
from seqfuse.layout.sparse.axis import numbers
from seqfuse.layout.sparse.tiling import unravelled


@dataclass(frozen=True, eq=False)
class RelativeBias:
    table: Tensor  # [heads, 2·r + 1 for each axis]
    coordinates: Tensor  # int32 [axes, tokens], by number; -1 for a global token

    @property
    def radii(self) -> tuple[int, ...]:
        return tuple(size // 2 for size in self.table.shape[1:])

    def entries(self, distances: Tensor) -> Tensor:
        """The place in a head's flat table, from `[axes, ...]` of query less key."""
        entry = distances.new_zeros(())
        for distance, radius in zip(distances, self.radii, strict=True):
            entry = entry * (2 * radius + 1) + distance.clamp(-radius, radius) + radius
        return entry


@cached
def coordinates_of(shape: tuple[int, ...], ends: tuple[int, int], device: torch.device) -> Tensor:
    found = unravelled(numbers(math.prod(shape)), shape)
    return lasting(torch.nn.functional.pad(found, ends, value=-1), device)
