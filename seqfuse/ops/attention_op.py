"""The op behind `attention`: q, k and v in, attention out."""

import math

from torch import Tensor

from seqfuse.layout.spec import SpecGrads, wide
from seqfuse.ops import fakes, strategies
from seqfuse.ops.backends.base import Attended, Cotangents
from seqfuse.ops.call import Shapes, agree, by_token, sizes_as_tensor, sizes_from_tensor
from seqfuse.ops.library import AttentionOp, Outputs, Saved, Tensors
from seqfuse.ops.options import Extras, Options
from seqfuse.ops.strategies.base import Kept, Strategy, extras_gradients


def _shapes(q: Tensor, key_shape: Tensors) -> Shapes:
    grids = tuple(q.shape[1:-2]), tuple(key_shape[1:-2])
    return Shapes(q.shape[0], *grids, key_shape[-2], key_shape[-1])


def _forward(operands: Tensors, extras: Extras, options: Options) -> Outputs:
    q, k, v = operands
    shapes = _shapes(q, k.shape)
    sizes = agree({"q": q, "k": k, "v": v}, shapes, extras, options)
    with strategies.running(q, shapes, extras, options, sizes) as strategy:
        (out, lse), kept = strategy.attention((by_token(q, 2), by_token(k, 2), by_token(v, 2)))
    kept = kept if options.save else Kept.new(q)
    return Outputs(out.view(q.shape), lse.view(q.shape[:-1]), *kept, sizes_as_tensor(sizes, q))


def _fake(operands: Tensors, extras: Extras, options: Options) -> Outputs:
    q, k, _ = operands
    lse = q.new_empty(q.shape[:-1], dtype=wide(q.dtype))
    return Outputs(q.new_empty(q.shape), lse, *fakes.kept(q, _shapes(q, k.shape), options))


def _keep(operands: Tensors, outputs: Outputs, options: Options) -> tuple[Tensors, Tensors]:
    if options.may_stay:
        return operands, outputs
    return (None,) * 3, (None, None, *outputs[2:])  # the stash has them, as they were attended to


def _backward(saved: Saved) -> Tensors:
    dout, sizes = saved.cotangents[0], sizes_from_tensor(saved.outputs.sizes)
    shapes = _shapes(dout, saved.key_shape)
    with strategies.running(dout, shapes, saved.extras, saved.options, sizes, True) as strategy:
        return _gradients(strategy, saved)


def _gradients(strategy: Strategy, saved: Saved) -> Tensors:
    dout, dlse = saved.cotangents
    local = None
    if saved.options.may_stay:
        q, k, v = (by_token(tensor, 2) for tensor in saved.operands)
        out, lse = saved.outputs[:2]
        local = (q, k, v), Attended(by_token(out, 2), by_token(lse, 1))
    # Viewed only once they are filled, so that a backend can hand its own results over.
    shapes = dout.shape, saved.key_shape, saved.key_shape
    dq, dk, dv = (dout.new_empty((s[0], math.prod(s[1:-2]), *s[-2:])) for s in shapes)
    sums = SpecGrads.zeros(strategy.spec, bias=saved.wanted[-1])
    cotangents = Cotangents(by_token(dout, 2), None if dlse is None else by_token(dlse, 1))
    kept = Kept(saved.outputs.stash, saved.outputs.stats)
    strategy.attention_backward(local, kept, cotangents, (dq, dk, dv), sums)
    grads = (grad.view(shape) for grad, shape in zip((dq, dk, dv), shapes, strict=True))
    return *grads, *extras_gradients(sums, saved.extras)


def _gradient_like(saved: Saved) -> Tensors:
    dout = saved.cotangents[0]
    return [dout.new_empty(shape) for shape in (dout.shape, saved.key_shape, saved.key_shape)]


OP = AttentionOp(
    "attention",
    ("Tensor q", "Tensor k", "Tensor v"),
    _forward,
    _fake,
    _keep,
    _backward,
    _gradient_like,
)
