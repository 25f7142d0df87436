"""A rank's own tokens under `heads`, `ring` and `halo`: its shard, and the replicated ones."""

from collections.abc import Sequence

from torch import Tensor

from seqfuse.comm.group import rank_and_size
from seqfuse.layout.shards import BACK, FRONT, SHARD, part_rows
from seqfuse.layout.spec import Spec, SpecGrads
from seqfuse.ops.call import Call

Parts = dict[int, Sequence[Tensor]]  # for each part of the tokens, some tensors `[B, tokens, ...]`


class OwnTokens:
    """The shard, and the replicated tokens at each end that has any."""

    def __init__(self, call: Call, spec: Spec) -> None:
        self.call, self.spec, (front, back) = call, spec, call.options.replicated
        self.ends = [end for end, tokens in ((FRONT, front), (BACK, back)) if tokens]
        self.parts = sorted([SHARD, *self.ends])
        # The stream of each part. A context that has no tokens is a stream all the same.
        self.stream = dict.fromkeys(self.parts, 0)
        if call.options.joint and call.shapes.projections:
            self.stream = {FRONT: 0, SHARD: 0 if back else 1, BACK: 1}

    def cut(self, by_stream: Sequence[Sequence[Tensor]]) -> Parts:
        """Views of each part, of each stream's tensors."""
        if len(by_stream) > 1 or not self.ends:
            return {part: by_stream[self.stream[part]] for part in self.parts}
        rows = part_rows(by_stream[0][0].shape[1], self.call.options.replicated)
        return {part: [t[:, rows[part]] for t in by_stream[0]] for part in self.parts}

    def clear_ends(self, gradients: Parts) -> None:
        """Zero the replicated tokens' gradients, of which a rank fills in only its own heads."""
        for end in self.ends:
            for gradient in gradients[end]:
                gradient.zero_()

    def transform(self, raw: Parts) -> Parts:
        """q and k after norm and RoPE, which are the first two of `raw`. The others stay."""
        return {
            part: [*self.call.backend.transform(q, k, self._spec(part)), *others]
            for part, (q, k, *others) in raw.items()
        }

    def transform_backward(self, raw: Parts, gradients: Parts, sums: SpecGrads) -> None:
        """Carry the gradients of q and k back through `transform`, in place."""
        for part, (q, k, *_) in raw.items():
            (dq, dk, *_), spec = gradients[part], self._spec(part)
            self.call.backend.transform_backward(q, k, dq, dk, spec, sums.for_part(part))

    def _spec(self, part: int) -> Spec:
        grid, options = self.call.grid, self.call.options
        assert options.group is not None
        rows = grid.own_rows(rank_and_size(options.group)[0], options.replicated)[part]
        return self.spec.for_part(part, rows)
