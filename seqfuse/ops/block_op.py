"""The ops behind a whole layer: tokens and weights in, the layer's output out.

They differ only in their operands. Each stream has x, the weights and biases of q, k and v, and
those of the output projection.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.shards import as_grid, by_token
from seqfuse.layout.spec import SpecGrads
from seqfuse.ops import strategies
from seqfuse.ops.call import Call, Shapes
from seqfuse.ops.library import AttentionOp, Outputs, Saved, Tensors
from seqfuse.ops.options import Options
from seqfuse.ops.projections import ALL, Linear, Projection, Stream, StreamGrads
from seqfuse.ops.strategies.base import NOTHING_SAVED, SavedBuffers, option_gradients
from seqfuse.zero_bubble.layer_gradients import bias_gradient, weight_gradient
from seqfuse.zero_bubble.split_backward import Gradient, Later

PACKED = (
    "Tensor x",
    "Tensor qkv_weight",
    "Tensor? qkv_bias",
    "Tensor out_weight",
    "Tensor? out_bias",
)
# Without a `k_weight`, `q_weight` and `q_bias` are packed ones.
SEPARATE = (
    "Tensor x",
    "Tensor q_weight", "Tensor? q_bias",
    "Tensor? k_weight", "Tensor? k_bias",
    "Tensor? v_weight", "Tensor? v_bias",
    "Tensor out_weight", "Tensor? out_bias",
)  # fmt: skip
CONTEXT = "Tensor context", *(operand.replace(" ", " context_") for operand in SEPARATE[1:])


class AttentionBlock(AttentionOp):
    """A layer whose first stream is x. A second one is the context, and gives the extra result."""

    def __init__(self, name: str, *streams: Sequence[str]) -> None:
        super().__init__(name, [operand for stream in streams for operand in stream])
        self._size = len(streams[0])  # the operands of one stream
        self._starts = range(0, len(streams) * self._size, self._size)

    def shapes(self, operands: Tensors, options: Options) -> Shapes:
        x, (outputs, inner), heads = operands[0], operands[self._size - 2].shape, options.heads
        head_dim, weights = inner // heads, operands[1 : self._size - 2 : 2]
        packed = len(weights) == 1 or weights[1] is None
        keys = (weights[0].shape[0] - inner) // 2 if packed else weights[1].shape[0]
        grid = tuple(x.shape[1:-1])
        if len(self._starts) > 1:
            grid = (grid[0] + operands[self._size].shape[1],)
        layout = HeadLayout(heads, keys // head_dim, head_dim)
        return Shapes(x.shape[0], grid, grid, layout, (x.shape[-1], outputs), packed)

    def backward_shapes(self, saved: Saved) -> Shapes:
        return self.shapes(saved.operands, saved.options)

    def forward(self, call: Call, operands: Tensors, options: Options) -> Outputs:
        streams = [self._stream(call, operands, start) for start in self._starts]
        with strategies.running(call, operands[0], options) as strategy:
            ys, saved = strategy.block(_reordered(streams, options))
        y, *context = _reordered(ys, options)
        results = (y, *context) if context else (as_grid(y, call.shapes.grid), None)
        return Outputs(*results, *(saved if options.save else NOTHING_SAVED))

    def has_extra(self, options: Options) -> bool:
        return len(self._starts) > 1

    def fake_results(self, operands: Tensors) -> tuple[Tensor, Tensor]:
        y, *context = (
            operands[0].new_empty(self._result_shape(operands, start)) for start in self._starts
        )
        return y, context[0] if context else y.new_empty(0)

    def keep(
        self, operands: Tensors, outputs: Outputs, options: Options
    ) -> tuple[Tensors, Tensors]:
        return operands, (None, None, *outputs[2:])

    def backward(self, call: Call, saved: Saved) -> Tensors:
        operands, options = saved.operands, saved.options
        found: list[Gradient] = [None] * len(operands)

        def layers(first: int, columns: Sequence[slice], rows: Tensor, gradient: Tensor) -> None:
            """Fill in the gradients of the layers from operand `first` on, by torch's matmul."""
            for number, own in enumerate(columns):
                dy = gradient if own is ALL else gradient[:, own]
                both: list[Any] = [(weight_gradient, rows, dy), (bias_gradient, dy)]
                for index, (function, *tensors) in enumerate(both, first + 2 * number):
                    if saved.later and saved.later[index]:
                        found[index] = Later(function, *tensors)
                    elif saved.wanted[index]:
                        found[index] = function(*tensors)

        with strategies.running(call, operands[0], options, backward=True) as strategy:
            streams, grads = [], []
            for start, dy in zip(self._starts, saved.cotangents, strict=False):
                x, stream = operands[start], self._stream(call, operands, start)
                dy = x.new_zeros(self._result_shape(operands, start)) if dy is None else dy
                found[start] = dx = x.new_empty(x.shape) if saved.wanted[start] else None
                qkv = partial(layers, start + 1, [own for own, _ in stream.qkv.columns])
                out = partial(layers, start + self._size - 2, [ALL])
                flat = by_token(dy, 1).contiguous(), None if dx is None else by_token(dx, 1)
                streams.append(stream)
                grads.append(StreamGrads(*flat, qkv, out))
            sums = SpecGrads.zeros(strategy.spec, *saved.wanted_biases)
            buffers = SavedBuffers(saved.outputs.activations, saved.outputs.statistics)
            strategy.block_backward(
                _reordered(streams, options), buffers, _reordered(grads, options), sums
            )
        return *found, *option_gradients(sums, options)

    def only_for_extra(self) -> Sequence[int]:
        """The context's output projection."""
        return [start + self._size - back for start in self._starts[1:] for back in (2, 1)]

    def fake_gradients(self, saved: Saved) -> Tensors:
        pairs = zip(saved.operands, saved.wanted, strict=False)
        return [operand.new_empty(operand.shape) if want else None for operand, want in pairs]

    def _stream(self, call: Call, operands: Tensors, start: int) -> Stream:
        x, *parameters = operands[start : start + self._size]
        *qkv, out = map(Linear, parameters[::2], parameters[1::2])
        layers = tuple(layer for layer in qkv if layer.weight is not None)
        return Stream(by_token(x, 1), Projection(layers, call.shapes.head_layout), out)

    def _result_shape(self, operands: Tensors, start: int) -> tuple[int, ...]:
        return *operands[start].shape[:-1], operands[start + self._size - 2].shape[0]


def _reordered(streams: Sequence[Any], options: Options) -> Sequence[Any]:
    """From the order of the operands to that of the sequence, and back."""
    return streams if len(streams) == 1 or options.back else streams[::-1]


OP = AttentionBlock("attention_block", PACKED)
SEPARATE_OP = AttentionBlock("separate_attention_block", SEPARATE)
JOINT_OP = AttentionBlock("joint_attention_block", SEPARATE, CONTEXT)
