"""The op behind `attention_block`: x and the weights in, the layer's output out."""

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
from seqfuse.ops.projections import Linear, PackedQKV, Weights
from seqfuse.ops.strategies.base import (
    NOTHING_SAVED,
    SavedBuffers,
    WeightGradients,
    option_gradients,
)
from seqfuse.zero_bubble.layer_gradients import bias_gradient, weight_gradient
from seqfuse.zero_bubble.split_backward import Gradient, Later

OPERANDS = (
    "Tensor x",
    "Tensor qkv_weight",
    "Tensor? qkv_bias",
    "Tensor out_weight",
    "Tensor? out_bias",
)
QKV_WEIGHT, OUT_WEIGHT = 1, 3  # their places; each is followed by its bias


class AttentionBlock(AttentionOp):
    def shapes(self, operands: Tensors, options: Options) -> Shapes:
        x, (outputs, inner) = operands[0], operands[OUT_WEIGHT].shape
        grid, layout = (
            tuple(x.shape[1:-1]),
            HeadLayout(options.heads, options.heads, inner // options.heads),
        )
        return Shapes(x.shape[0], grid, grid, layout, (x.shape[-1], outputs))

    def backward_shapes(self, saved: Saved) -> Shapes:
        return self.shapes(saved.operands, saved.options)

    def forward(self, call: Call, operands: Tensors, options: Options) -> Outputs:
        x = operands[0]
        with strategies.running(call, x, options) as strategy:
            y, saved = strategy.block(by_token(x, 1), _weights(call, operands))
        return Outputs(
            as_grid(y, call.shapes.grid), None, *(saved if options.save else NOTHING_SAVED)
        )

    def fake_results(self, operands: Tensors) -> tuple[Tensor, Tensor]:
        x = operands[0]
        return x.new_empty((*x.shape[:-1], operands[OUT_WEIGHT].shape[0])), x.new_empty(0)

    def keep(
        self, operands: Tensors, outputs: Outputs, options: Options
    ) -> tuple[Tensors, Tensors]:
        return operands, (None, None, *outputs[2:])

    def backward(self, call: Call, saved: Saved) -> Tensors:
        x, outputs = saved.operands[0], saved.outputs
        grads: list[Gradient] = [None] * len(OPERANDS)

        def layer(weight: int, rows: Tensor, dy: Tensor) -> None:
            """Fill in a layer's gradients, by torch's matmul, which does long reductions best."""
            both: list[Any] = [(weight_gradient, rows, dy), (bias_gradient, dy)]
            for index, (gradient, *tensors) in enumerate(both, weight):
                if saved.later and saved.later[index]:
                    grads[index] = Later(gradient, *tensors)
                elif saved.wanted[index]:
                    grads[index] = gradient(*tensors)

        with strategies.running(call, x, saved.options, backward=True) as strategy:
            sums = SpecGrads.zeros(strategy.spec, bias=saved.wants("bias"))
            grads[0] = dx = x.new_empty(x.shape) if saved.wanted[0] else None
            strategy.block_backward(
                by_token(x, 1),
                _weights(call, saved.operands),
                SavedBuffers(outputs.activations, outputs.statistics),
                by_token(saved.cotangents[0], 1).contiguous(),
                None if dx is None else by_token(dx, 1),
                sums,
                WeightGradients(qkv=partial(layer, QKV_WEIGHT), out=partial(layer, OUT_WEIGHT)),
            )
        return *grads, *option_gradients(sums, saved.options)

    def fake_gradients(self, saved: Saved) -> Tensors:
        pairs = zip(saved.operands, saved.wanted, strict=False)
        return [operand.new_empty(operand.shape) if want else None for operand, want in pairs]


def _weights(call: Call, operands: Tensors) -> Weights:
    _, qkv_weight, qkv_bias, out_weight, out_bias = operands
    qkv = PackedQKV(Linear(qkv_weight, qkv_bias), call.shapes.head_layout)
    return Weights(qkv, Linear(out_weight, out_bias))


OP = AttentionBlock("attention_block", OPERANDS)
