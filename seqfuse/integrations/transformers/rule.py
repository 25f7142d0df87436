"""Which keys each query sees, without an entry for each pair."""

from typing import NamedTuple

import torch
from torch import Tensor

OPEN = -1  # a side of the window that has no limit, as in `Sliding`


class Rule(NamedTuple):
    """A query sees a key if every field allows it. The default is full attention.

    Args:
        left, right: how many keys a query sees before and after its own. Causal is `right=0`.
        filled: 0-D; how many keys a static cache holds. The last query lies on the last of
            those, or without `filled` on the last key of all. Only a causal rule has it.
        real: `[B, Lk]`, False for padding.
        runs: `[B, L]`, the number of each token's packed sequence. It never falls along a row.
        pairs: `[B, 1, Lq, Lk]` booleans, for a mask that the other fields cannot express.
    """

    left: int = OPEN
    right: int = OPEN
    filled: Tensor | None = None
    real: Tensor | None = None
    runs: Tensor | None = None
    pairs: Tensor | None = None

    def to(self, device: torch.device) -> "Rule":
        """This rule with its tensors on `device`."""
        tensors = self.filled, self.real, self.runs, self.pairs
        return Rule(self.left, self.right, *[t if t is None else t.to(device) for t in tensors])

    def dense(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """The booleans `[B or 1, 1, Lq, Lk]` that the rule stands for."""
        first = (keys if self.filled is None else self.filled) - queries
        own_key = first + torch.arange(queries, device=device)[:, None]
        key = torch.arange(keys, device=device)
        allowed = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
        if self.left != OPEN:
            allowed = allowed & (key >= own_key - self.left)
        if self.right != OPEN:
            allowed = allowed & (key <= own_key + self.right)
        if self.real is not None:
            allowed = allowed & self.real[:, None, None]
        if self.runs is not None:
            allowed = allowed & same_run(self.runs)
        return allowed if self.pairs is None else allowed & self.pairs


def same_run(runs: Tensor) -> Tensor:
    """`[B, 1, L, L]`: whether two tokens belong to one packed sequence."""
    return runs[:, None, :, None] == runs[:, None, None, :]
