"""The op behind `attention_block`: x and the weights in, the layer's output out."""

from collections.abc import Sequence

from torch import Tensor

from seqfuse.layout.spec import SpecGrads
from seqfuse.ops import fakes, strategies
from seqfuse.ops.backends.base import Weights, one_piece
from seqfuse.ops.call import Shapes, agree, by_token, prepare, sizes_as_tensor, sizes_from_tensor
from seqfuse.ops.library import AttentionOp, Outputs, Saved, Tensors
from seqfuse.ops.options import Extras, Options
from seqfuse.ops.strategies.base import Kept, extras_gradients


def _shapes(x: Tensor, weights: Weights, options: Options) -> Shapes:
    grid, head_dim = tuple(x.shape[1:-1]), weights.out_weight.shape[1] // options.heads
    return Shapes(x.shape[0], grid, grid, options.heads, head_dim, projections=True)


def _forward(operands: Tensors, extras: Extras, options: Options) -> Outputs:
    x, weights = operands[0], Weights(*operands[1:])
    shapes = _shapes(x, weights, options)
    sizes = agree({"x": x, **weights._asdict()}, shapes, extras, options)
    call = prepare(x, shapes, extras, options, sizes)
    y, attended, kept = strategies.of(call).block(by_token(x, 1), weights)
    if not options.save:
        attended, kept = x.new_empty(0), Kept.nothing(x)
    y = y.view(*x.shape[:-1], y.shape[-1])
    return Outputs(y, attended.view(-1), *kept, sizes_as_tensor(sizes, x))


def _fake(operands: Tensors, extras: Extras, options: Options) -> Outputs:
    x, weights = operands[0], Weights(*operands[1:])
    outputs, inner = weights.out_weight.shape
    attended = x.new_empty(x.numel() // x.shape[-1] * inner if options.save else 0)
    kept = fakes.kept(x, _shapes(x, weights, options), options, True)
    return Outputs(x.new_empty((*x.shape[:-1], outputs)), attended, *kept)


def _keep(operands: Tensors, outputs: Outputs, options: Options) -> tuple[Tensors, Tensors]:
    return operands, (None, *outputs[1:])


def _backward(saved: Saved) -> Tensors:
    x, weights, options = saved.operands[0], Weights(*saved.operands[1:]), saved.options
    shapes = _shapes(x, weights, options)
    call = prepare(x, shapes, saved.extras, options, sizes_from_tensor(saved.outputs.sizes))
    dy = by_token(saved.cotangents[0], 1).contiguous()
    attended = saved.outputs.second.view(*dy.shape[:2], options.heads, shapes.head_dim)
    dqkv = x.new_empty((*dy.shape[:2], 3, options.heads, shapes.head_dim))
    sums = SpecGrads.zeros(call.spec, bias=saved.wanted[-1])
    of_output_layer: list[Tensor | None] = []

    def output_layer() -> None:
        rows = one_piece(attended)[0], one_piece(dy)[0]
        of_output_layer.extend(_layer_gradients(*rows, saved.wanted[3:5]))

    kept = Kept(saved.outputs.stash, saved.outputs.stats)
    strategies.of(call).block_backward(attended, kept, weights, dy, dqkv, sums, output_layer)
    rows, dx = one_piece(dqkv)[0], None
    if saved.wanted[0]:
        dx = x.new_empty(x.shape)
        call.backend.project(rows, weights.qkv_weight.T, None, one_piece(by_token(dx, 1)))
    of_qkv_layer = _layer_gradients(x.flatten(0, -2), rows, saved.wanted[1:3])
    return dx, *of_qkv_layer, *of_output_layer, *extras_gradients(sums, saved.extras)


def _layer_gradients(x: Tensor, dy: Tensor, wanted: Sequence[bool]) -> Tensors:
    """A long reduction into a small result, which torch's matmul does best on every backend."""
    return dy.T @ x if wanted[0] else None, dy.sum(0) if wanted[1] else None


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
