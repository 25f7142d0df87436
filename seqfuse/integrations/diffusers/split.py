"""One rank's share of a model's tokens."""

import torch
from torch import Tensor

from seqfuse.comm.collectives import all_gather
from seqfuse.comm.group import SequenceParallel, rank_and_size
from seqfuse.layout.shards import chunk_sizes


class Split:
    """`tokens` video or image tokens, cut among the ranks as by `torch.chunk`.

    A tensor with more entries than that also has text, which every rank keeps. A rank whose share
    is empty holds one token of filler, since models cannot reshape an empty tensor. Nothing
    attends to the filler, and it is never gathered.

    Args:
        parallel: None for one device.
        text_first: whether text comes before the other tokens, or after them.

    Attributes:
        size: this rank's share.
        start, held: the tokens that it holds: its share, or the filler.
    """

    def __init__(self, tokens: int, parallel: SequenceParallel | None, text_first: bool) -> None:
        rank, ranks = (0, 1) if parallel is None else rank_and_size(parallel.group_name)
        self.tokens, self.parallel, self.text_first = tokens, parallel, text_first
        self.sizes = chunk_sizes(tokens, ranks)
        self.size = self.sizes[rank]
        self.start, self.held = (sum(self.sizes[:rank]), self.size) if self.size else (0, 1)

    def ends(self, text: int) -> tuple[int, int]:
        """So many tokens of `text`, as the argument `replicated`."""
        return (text, 0) if self.text_first else (0, text)

    def own(self, whole: Tensor, dim: int = 1) -> Tensor:
        """What this rank holds. Backward sends nothing: the mean over the ranks joins the parts."""
        if self.parallel is None:
            return whole
        text, tokens = self._apart(whole, self.tokens, dim)
        return self._together(text, tokens.narrow(dim, self.start, self.held), dim)

    def gather(self, own: Tensor, dim: int = 1) -> Tensor:
        """The reverse of `own`."""
        if self.parallel is None:
            return own
        text, held = self._apart(own, self.held, dim)
        tokens = all_gather(
            held.narrow(dim, 0, self.size), dim, self.sizes, self.parallel.group_name
        )
        return self._together(text, tokens, dim)

    def mean(self, own: Tensor) -> Tensor:
        """The mean over all tokens of `own[B, tokens, ...]`, with the same bits on every rank.

        A sum over the ranks would send less, but count the filler, and the text once for each rank.
        """
        return self.gather(own).mean((0, 1))

    def without_filler(self, own: Tensor) -> Tensor:
        return own if self.size else self._apart(own, 1, 1)[0]

    def with_filler(self, real: Tensor) -> Tensor:
        if self.size:
            return real
        filler = real.new_zeros((real.shape[0], 1, *real.shape[2:]))
        return torch.cat([real, filler] if self.text_first else [filler, real], 1)

    def _apart(self, x: Tensor, tokens: int, dim: int) -> tuple[Tensor, Tensor]:
        """The text of `x`, and its other `tokens`."""
        text = x.shape[dim] - tokens
        if self.text_first:
            return x.narrow(dim, 0, text), x.narrow(dim, text, tokens)
        return x.narrow(dim, tokens, text), x.narrow(dim, 0, tokens)

    def _together(self, text: Tensor, tokens: Tensor, dim: int) -> Tensor:
        if text.shape[dim] == 0:
            return tokens
        return torch.cat([text, tokens] if self.text_first else [tokens, text], dim)
