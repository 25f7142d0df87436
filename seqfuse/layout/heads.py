"""How many heads attention has, and how wide they are."""

from typing import NamedTuple


class HeadLayout(NamedTuple):
    """The heads of q, those of k and v, and their size.

    With fewer key heads than query heads (GQA), query head h reads key head `h // q_per_kv`.
    """

    heads: int
    key_heads: int
    head_dim: int

    @property
    def q_per_kv(self) -> int:
        """How many query heads share one key head."""
        return self.heads // self.key_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """The features of one token's q, k and v."""
        keys = self.key_heads * self.head_dim
        return self.heads * self.head_dim, keys, keys
