"""Backward of norm, RoPE and attention for short groups: a program does one head of one tile."""

import triton.language as tl
from torch import Tensor

from seqfuse.kernels.device.head import (
    Head,
    accumulate,
    all_dots,
    as_accumulators,
    load_head,
    product,
    scaled,
    store_head,
    zero_head,
)
from seqfuse.kernels.device.language import device, hidden_zero, kernel, rounded
from seqfuse.kernels.device.masks import (
    undropped,
)
from seqfuse.kernels.device.norm import (
    BIAS,
    K_SIDE,
    Q_SIDE,
    load_parameter,
    new_partials,
    standardised,
    standardised_back,
    store_partials,
    transformed,
)
from seqfuse.kernels.device.operands import (
    HeadShape,
    PackedMasks,
    Packing,
    Strided,
    Transform,
    optional,
)
from seqfuse.kernels.device.rope import Angles, angles_of, hold_angles, rotated_back
from seqfuse.kernels.device.scores import Scoring, through_scores
from seqfuse.kernels.device.short_groups import (
    as_keys,
    dropped,
    packed_softmax,
    shared_arguments,
    tile_count,
)
from seqfuse.kernels.device.tokens import (
    Tokens,
    address,
    packed_groups,
)
from seqfuse.kernels.runtime.launch import Launch
from seqfuse.kernels.runtime.tiles import Tile
from seqfuse.layout.spec import Spec


@device
def transformed_as_accumulators(
    raw: Head,
    SIDE: tl.constexpr,
    angles: Angles,
    qk_transform: Transform,
    tokens: Tokens,
    shape: HeadShape,
) -> Head:
    """`transformed`, in the layout that the gradients will have.

    One load of the angles then serves both directions.
    """
    if qk_transform.rope is not None or qk_transform[SIDE] is not None:
        x = as_accumulators(raw, shape)
        raw = transformed(x, SIDE, angles, qk_transform, tokens, shape, raw[0].dtype, True)
    return raw


@device
def store_gradient(
    target: Strided,
    grad: Head,
    raw: Strided,
    SIDE: tl.constexpr,
    partials: tl.tensor,
    qk_transform: Transform,
    used: Tokens,
    tokens: Tokens,
    head: tl.tensor,
    shape: HeadShape,
) -> None:
    """Carry `grad` back through the norm of the `used` tokens, if there is one, and store it."""
    if qk_transform[SIDE] is not None:
        x = as_accumulators(load_head(raw, used, head, shape), shape)
        # Or the weight's address would wait in registers since the norm.
        weight = qk_transform[SIDE] + 8 * hidden_zero(head)
        unit, inverse = standardised(x, qk_transform, used, shape, 0, True)
        store_partials(partials, tl.program_id(0), grad, unit, qk_transform[SIDE + BIAS], shape)
        grad = product(grad, load_parameter(weight, shape, True))
        grad = standardised_back(grad, unit, inverse, qk_transform, used, shape, 0, True)
    store_head(target, tokens, head, shape, grad)


@kernel
def short_backward(
    Q: Strided,
    K: Strided,
    V: Strided,
    dO: Strided,
    dlse: Strided,
    dQ: Strided,
    dK: Strided,
    dV: Strided,
    q_partials: tl.tensor,
    k_partials: tl.tensor,
    qk_transform: Transform,
    masks: PackedMasks,
    packing: Packing,
    shape: HeadShape,
    scoring: Scoring,
    heads: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Fill dQ, dK and dV for one head of one tile.

    The whole softmax is at hand, so neither the output nor the log-sum-exp is read.
    """
    head, number = tl.program_id(0) % heads, tl.program_id(0) // heads
    # Each stage finds its tokens anew: kept from the last one, their addresses would spill.
    tile = packed_groups(packing, number, 0, BLOCK_M)
    tokens, keys = tile.tokens, as_keys(tile, masks)
    q, k = load_head(Q, tokens, head, shape), load_head(K, keys, head, shape)
    held: Angles = ()
    if BLOCK_M <= 64:  # the scores of a larger tile leave no registers for them
        held = hold_angles(qk_transform, tokens, shape, True)
    angles = angles_of(held, qk_transform, tokens, head, shape, True)
    q = transformed_as_accumulators(q, Q_SIDE, angles, qk_transform, tokens, shape)
    k = transformed_as_accumulators(k, K_SIDE, angles, qk_transform, keys, shape)

    tile = packed_groups(packing, number, hidden_zero(head), BLOCK_M)
    tokens, keys = tile.tokens, as_keys(tile, masks)
    do, v = load_head(dO, tokens, head, shape), load_head(V, keys, head, shape)
    dots = all_dots(q, k, PRECISION)
    p, inverse, _ = packed_softmax(dots, tile, head, masks, scoring, q[0].dtype)
    p *= inverse[:, None]
    zero = zero_head(shape, BLOCK_M)
    dv = accumulate(zero, tl.trans(dropped(p, tile, head, masks)), do, PRECISION)
    store_head(dV, tokens, head, shape, [undropped(part, masks.drop) for part in dv])
    dp = undropped(dropped(all_dots(do, v, PRECISION), tile, head, masks), masks.drop)
    delta = tl.sum(p * dp, 1)
    if dlse is not None:
        delta -= tl.load(address(dlse, tokens, head), mask=tokens.valid, other=0.0)
    ds = rounded(through_scores(p, dots, scoring) * (dp - delta[:, None]), q[0].dtype)

    dq = scaled(accumulate(zero, ds, k, PRECISION), scoring.scale)
    dk = scaled(accumulate(zero, tl.trans(ds), q, PRECISION), scoring.scale)
    if qk_transform.rope is not None:
        if hidden_zero(head) == 0:  # a branch, so that both are done before the angles are dropped
            again = packed_groups(packing, number, hidden_zero(head), BLOCK_M)
            turned = angles_of(held, qk_transform, again.tokens, head, shape, True)
            dq = rotated_back(dq, turned, qk_transform, shape, q[0].dtype)
            dk = rotated_back(dk, turned, qk_transform, shape, k[0].dtype)
    tile = packed_groups(packing, number, hidden_zero(head), BLOCK_M)
    tokens, keys = tile.tokens, as_keys(tile, masks)
    store_gradient(dQ, dq, Q, Q_SIDE, q_partials, qk_transform, tokens, tokens, head, shape)
    store_gradient(dK, dk, K, K_SIDE, k_partials, qk_transform, keys, tokens, head, shape)


def launch(
    inputs: tuple[Tensor, Tensor, Tensor],
    dout: Tensor,
    dlse: Tensor | None,
    grads: tuple[Tensor, Tensor, Tensor],
    spec: Spec,
    tile: Tile,
) -> tuple[Launch, Tensor | None, Tensor | None]:
    """The launch that fills `grads`, and the partial sums for the norms of q and of k."""
    q = inputs[0]
    programs = tile_count(q.shape[0], spec.groups, tile) * q.shape[2]
    partials = new_partials(spec.norms.q, programs), new_partials(spec.norms.k, programs)
    tensors = map(optional, (*inputs, dout, dlse, *grads))
    arguments = *tensors, *partials, *shared_arguments(q, spec)
    return Launch(short_backward, tile, programs, arguments), *partials
