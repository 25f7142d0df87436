"""The op behind `attention_block`: x and the weights in, the layer's output out."""

from functools import partial

from torch import Tensor

from seqfuse.layout.spec import SpecGrads
from seqfuse.ops import fakes, strategies
from seqfuse.ops.backends.base import Weights
from seqfuse.ops.call import Shapes, agree, by_token, sizes_as_tensor, sizes_from_tensor
from seqfuse.ops.layer_gradients import bias_gradient, weight_gradient
from seqfuse.ops.library import AttentionOp, Outputs, Saved, Tensors
from seqfuse.ops.options import Extras, Options
from seqfuse.ops.split_backward import Gradient, Later
from seqfuse.ops.strategies.base import Kept, Projections, Strategy, extras_gradients


def _shapes(x: Tensor, weights: Weights, options: Options) -> Shapes:
    grid, head_dim = tuple(x.shape[1:-1]), weights.out_weight.shape[1] // options.heads
    widths = x.shape[-1], weights.out_weight.shape[0]
    return Shapes(x.shape[0], grid, grid, options.heads, head_dim, widths)


def _forward(operands: Tensors, extras: Extras, options: Options) -> Outputs:
    x, weights = operands[0], Weights(*operands[1:])
    shapes = _shapes(x, weights, options)
    sizes = agree({"x": x, **weights._asdict()}, shapes, extras, options)
    with strategies.running(x, shapes, extras, options, sizes) as strategy:
        y, kept = strategy.block(by_token(x, 1), weights)
    kept = kept if options.save else Kept.new(x)
    y = y.view(*x.shape[:-1], y.shape[-1])
    return Outputs(y, x.new_empty(0), *kept, sizes_as_tensor(sizes, x))


def _fake(operands: Tensors, extras: Extras, options: Options) -> Outputs:
    x, weights = operands[0], Weights(*operands[1:])
    kept = fakes.kept(x, _shapes(x, weights, options), options)
    return Outputs(x.new_empty((*x.shape[:-1], weights.out_weight.shape[0])), x.new_empty(0), *kept)


def _keep(operands: Tensors, outputs: Outputs, options: Options) -> tuple[Tensors, Tensors]:
    return operands, (None, None, *outputs[2:])


def _backward(saved: Saved) -> Tensors:
    x, weights, options = saved.operands[0], Weights(*saved.operands[1:]), saved.options
    shapes, sizes = _shapes(x, weights, options), sizes_from_tensor(saved.outputs.sizes)
    with strategies.running(x, shapes, saved.extras, options, sizes, True) as strategy:
        return _gradients(strategy, saved)


def _gradients(strategy: Strategy, saved: Saved) -> Tensors:
    x, weights = saved.operands[0], Weights(*saved.operands[1:])
    sums = SpecGrads.zeros(strategy.spec, bias=saved.wanted[-1])
    dx = x.new_empty(x.shape) if saved.wanted[0] else None
    grads: list[Gradient] = [dx, None, None, None, None]

    def layer(weight: int, rows: Tensor, dy: Tensor) -> None:
        """A long reduction into a small result, which torch's matmul does best on every backend."""
        both = Later(weight_gradient, rows, dy), Later(bias_gradient, dy)
        for index, gradient in enumerate(both, weight):
            if saved.wanted[index]:
                grads[index] = gradient if saved.later and saved.later[index] else gradient()

    strategy.block_backward(
        by_token(x, 1),
        weights,
        Kept(saved.outputs.stash, saved.outputs.stats),
        by_token(saved.cotangents[0], 1).contiguous(),
        None if dx is None else by_token(dx, 1),
        sums,
        Projections(qkv=partial(layer, 1), out=partial(layer, 3)),
    )
    return *grads, *extras_gradients(sums, saved.extras)


def _gradient_like(saved: Saved) -> Tensors:
    pairs = zip(saved.operands, saved.wanted, strict=False)
    return [operand.new_empty(operand.shape) if want else None for operand, want in pairs]


OP = AttentionOp(
    "attention_block",
    ("Tensor x", "Tensor qkv_weight", "Tensor? qkv_bias", "Tensor out_weight", "Tensor? out_bias"),
    _forward,
    _fake,
    _keep,
    _backward,
    _gradient_like,
)
