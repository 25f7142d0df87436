"""What a self-attention layer is told about the call that it is part of."""

import copy
from typing import Any

import torch
from torch import Tensor

from seqfuse.comm.group import SequenceParallel
from seqfuse.core.records import replaced
from seqfuse.integrations import nested
from seqfuse.integrations.diffusers.plan import Blocks
from seqfuse.integrations.diffusers.split import Split
from seqfuse.layout.rope import Rope
from seqfuse.layout.sparse.rules import UserPattern
from seqfuse.ops.request import Request


class Carrier:
    """Takes the place of an argument that a block hands to its self-attention.

    Kept on the model, it could be a later call's by the time checkpointing recomputes the block. It
    is not a tuple or a dataclass, since FSDP2 would round the tables in those to a narrow dtype.

    Args:
        value: the argument, as the model's own processor needs it on this rank.
        key: tells the models apart.
        rope: `value` for the fused layer, over all tokens.
        grid: of all tokens, if there is a `pattern`.
        reads: whether the layer is one of the blocks' `readers`.
    """

    def __init__(
        self,
        blocks: Blocks,
        split: Split,
        value: Any,
        key: str,
        *,
        rope: Rope | None = None,
        pattern: UserPattern | None = None,
        grid: tuple[int, ...] | None = None,
        reads: bool = False,
    ) -> None:
        self.blocks, self.split, self.value, self.rope = blocks, split, value, rope
        self.pattern, self.grid, self.key, self.reads = pattern, grid, key, reads
        self.training = torch.is_grad_enabled()  # noted here, since a checkpoint may turn it off

    def sharded(self, request: Request, text: int) -> Request:
        """`request` for this rank's tokens, and so many tokens of `text` beside them."""
        parallel = self.split.parallel
        if parallel is not None and parallel.strategy == "halo" and self.pattern is None:
            parallel = SequenceParallel(parallel.group, chunks=parallel.chunks)  # a dense layer
        return replaced(
            request,
            parallel=parallel,
            shard_sizes=None if parallel is None else self.split.sizes,
            replicated=self.split.ends(text),
            pattern=self.pattern,
            grid=self.grid,
        )

    def to(self, device: Any, **_: Any) -> "Carrier":
        """The same on `device`. accelerate calls this where the blocks lie on several."""
        leaves = nested.leaves(self.value).items()
        moved = {name: leaf.to(device) for name, leaf in leaves if isinstance(leaf, Tensor)}
        other = copy.copy(self)
        other.value = nested.replaced(self.value, moved)
        other.rope = None if self.rope is None else self.rope.to(device)
        return other
