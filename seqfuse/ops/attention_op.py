"""The op behind `attention`: q, k and v in, attention out."""

import math
from collections.abc import Sequence

from torch import Tensor

from seqfuse.core.dtypes import wide
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.shards import as_grid, by_token
from seqfuse.layout.spec import SpecGrads
from seqfuse.ops import strategies
from seqfuse.ops.backends.base import Attended, Cotangents
from seqfuse.ops.call import Call, Shapes
from seqfuse.ops.library import AttentionOp, Outputs, Saved, Tensors
from seqfuse.ops.options import Options
from seqfuse.ops.strategies.base import NOTHING_SAVED, Operands, SavedBuffers, option_gradients


class Attention(AttentionOp):
    def shapes(self, operands: Tensors, options: Options) -> Shapes:
        return _shapes(operands[0].shape, operands[1].shape)

    def backward_shapes(self, saved: Saved) -> Shapes:
        return _shapes(saved.cotangents[0].shape, saved.key_shape)

    def forward(self, call: Call, operands: Tensors, options: Options) -> Outputs:
        q, k, v = operands
        with strategies.running(call, q, options) as strategy:
            (out, lse), saved = strategy.attention((by_token(q, 2), by_token(k, 2), by_token(v, 2)))
        grid = call.shapes.grid
        return Outputs(
            as_grid(out, grid), as_grid(lse, grid), *(saved if options.save else NOTHING_SAVED)
        )

    def has_extra(self, options: Options) -> bool:
        return options.return_lse

    def fake_results(self, operands: Tensors) -> tuple[Tensor, Tensor]:
        q = operands[0]
        return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=wide(q.dtype))

    def keep(
        self, operands: Tensors, outputs: Outputs, options: Options
    ) -> tuple[Tensors, Tensors]:
        if options.may_stay:
            return operands, outputs
        # The activations hold them, as attended. A norm across heads was applied before they left.
        raw = operands[:2] if options.across_heads(operands[0].shape[-1]) else (None, None)
        return (*raw, None), (None, None, *outputs[2:])

    def backward(self, call: Call, saved: Saved) -> Tensors:
        (dout, dlse), outputs, shapes = saved.cotangents, saved.outputs, call.shapes
        with strategies.running(call, dout, saved.options, backward=True) as strategy:
            inputs, result = [t if t is None else by_token(t, 2) for t in saved.operands], None
            if saved.options.may_stay:
                result = Attended(by_token(outputs.result, 2), by_token(outputs.extra, 1))
            cotangents = Cotangents(by_token(dout, 2), None if dlse is None else by_token(dlse, 1))
            keys = saved.key_shape[0], math.prod(shapes.key_grid), *saved.key_shape[-2:]
            grads = dout.new_empty(cotangents.out.shape), dout.new_empty(keys), dout.new_empty(keys)
            sums = SpecGrads.zeros(strategy.spec, *saved.wanted_biases)
            buffers = SavedBuffers(outputs.activations, outputs.statistics)
            strategy.attention_backward(Operands(inputs, result), buffers, cotangents, grads, sums)
        grids = shapes.grid, shapes.key_grid, shapes.key_grid
        return *map(as_grid, grads, grids), *option_gradients(sums, saved.options)

    def fake_gradients(self, saved: Saved) -> Tensors:
        dout = saved.cotangents[0]
        return [dout.new_empty(shape) for shape in (dout.shape, saved.key_shape, saved.key_shape)]


def _shapes(q: Sequence[int], k: Sequence[int]) -> Shapes:
    return Shapes(q[0], tuple(q[1:-2]), tuple(k[1:-2]), HeadLayout(q[-2], k[-2], k[-1]))


OP = Attention("attention", ("Tensor q", "Tensor k", "Tensor v"))
