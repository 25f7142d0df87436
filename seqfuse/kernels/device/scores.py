"""The one place where kernels turn the dot products of q and k into scores, and its backward.

Scores are kept in base 2, so that the scale folds into the exponent's multiply-add. With a bias
they stay natural: masks hold the most negative float, which a factor of log2(e) would overflow.
They also do in float32, where that factor's rounding would show in large scores.
"""

from typing import Any, NamedTuple

import triton.language as tl

from seqfuse.kernels.device.language import LN_2, LOG2_E, device
from seqfuse.kernels.device.operands import constant
from seqfuse.layout.spec import SPARSE, Spec

# What the kernels can do, for the backends that launch them.
FEATURES = frozenset(
    {"window", "causal", "bias", "key_lengths", "packed keys", "dropout_p", "grouped heads"}
    | {"return_lse", "a gradient for the log-sum-exp", "softcap"}
    | SPARSE
    | {"cache"}
)


class Scoring(NamedTuple):
    """The options that act on each score alone."""

    scale: Any
    softcap: Any
    LINEAR: Any  # whether a score is just its dot times `scale`, before any bias


def scoring_of(spec: Spec) -> Scoring:
    return Scoring(spec.scale, spec.softcap, constant(int(spec.softcap is None)))


@device
def scores_of(
    dots: tl.tensor, scoring: Scoring, bias: tl.tensor, NATURAL: tl.constexpr
) -> tl.tensor:
    """The scores of a tile of `dots`. `bias` broadcasts against them, and may be None."""
    if scoring.softcap is None:
        scores = dots * in_score_units(scoring.scale, NATURAL)
    else:
        scores = capped(dots, scoring) * in_score_units(scoring.softcap, NATURAL)
    if bias is not None:
        scores += bias
    return scores


@device
def through_scores(x: tl.tensor, dots: tl.tensor, scoring: Scoring) -> tl.tensor:
    """`x` times the derivative of each score by its dot, without the factor `scoring.scale`.

    Kernels apply that factor once, to the summed gradient. They call this on the weights, before
    those meet the cotangents, so that the `dots` need not stay in registers.
    """
    if scoring.softcap is not None:
        tanh = capped(dots, scoring)
        x *= 1.0 - tanh * tanh
    return x


@device
def capped(dots: tl.tensor, scoring: Scoring) -> tl.tensor:
    """`tanh(scale·dots / softcap)`, to a few roundings of float32 however small it is.

    The GPU's own `tanh.approx` has 11 bits. Near 0 the formula with an exponential cancels, which a
    large cap would magnify, so there it is the Taylor series.
    """
    x = dots * (scoring.scale / scoring.softcap)
    square = x * x
    series = square * (-1382.0 / 155925.0) + 62.0 / 2835.0
    series = (series * square - 17.0 / 315.0) * square + 2.0 / 15.0
    series = (series * square - 1.0 / 3.0) * square * x + x
    far = 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
    return tl.where(square < 0.16, series, far)


@device
def in_score_units(x: tl.tensor, NATURAL: tl.constexpr) -> tl.tensor:
    if not NATURAL:
        x = x * LOG2_E
    return x


@device
def exp_of(x: tl.tensor, NATURAL: tl.constexpr) -> tl.tensor:
    if NATURAL:
        x = x * LOG2_E
    return tl.exp2(x)


@device
def log_sum_exp(row_max: tl.tensor, row_sum: tl.tensor, NATURAL: tl.constexpr) -> tl.tensor:
    if not NATURAL:
        row_max = row_max * LN_2
    return row_max + tl.log2(row_sum) * LN_2


@device
def finite(row_max: tl.tensor) -> tl.tensor:
    """A row's largest score, fit to subtract from its scores even if all are -inf."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)
