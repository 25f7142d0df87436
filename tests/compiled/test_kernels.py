"""Every kernel and variant against float64, compiled as for a GPU and executed by `tests/ptxrun`.

The emulator also fails a launch that strays, races or trusts a false alignment. Some widths and
groups are long enough for a pipeline to use its buffers a second time.
"""

import functools
from dataclasses import dataclass, field, replace

import pytest
import torch

import seqfuse
from seqfuse.kernels.runtime import launch, specialisation
from seqfuse.kernels.runtime.tiles import KERNELS
from seqfuse.layout import dropout
from seqfuse.ops.backends.base import Attended, Backend, RunningSoftmax
from seqfuse.ops.backends.triton_backends import TritonBackend
from seqfuse.tools.accuracy import evaluate, worst_error
from tests import ptxrun
from tests.support import reference
from tests.support.cases import COGVIDEOX, WAN, Case, NormCase, far
from tests.support.joint import check_joint
from tests.support.layers import randomised

BF16, HALF = torch.bfloat16, torch.float16
STREAMING = ("streaming_forward", "streaming_dq", "streaming_dkdv")
SHORT = ("short_forward", "short_backward")
NORM_ROPE = ("norm_rope_forward", "norm_rope_backward")
ACROSS = ("across_heads_forward", "across_heads_backward")


@dataclass(frozen=True)
class Variant:
    """One call, and the kernels that it is there to check."""

    kernels: tuple
    case: Case
    backend: str = "triton"
    layer: bool = False
    training: bool = True
    arch: int = 90
    bias: tuple | None = None
    mask: tuple | None = None
    dropout_p: float = 0.0
    place: object = field(default=lambda tensor: tensor)


def layer(kernels, case, backend="fused", **options):
    return Variant(kernels, case, backend, layer=True, **options)


LAYER = Case((12, 13), 1, 2, 72, BF16, window=(-1, 1), rope="adjacent", norm=True, width=328)
RAGGED = replace(LAYER, grid=(2, 9, 9), window=(-1, 8, 8), shift=(0, 0, 1))
PLAIN = Case((140,), 1, 2, 72, BF16)
ONE_LAUNCH = ("block_forward",)

VARIANTS = {
    "temporal inference": layer(ONE_LAUNCH, LAYER, training=False),
    "temporal training": layer((*ONE_LAUNCH, "linear_forward", "short_backward"), LAYER),
    "ragged windows of 128": layer((*ONE_LAUNCH, "short_backward"), RAGGED),
    "heads of 64, halves, rope per head": layer(
        ONE_LAUNCH,
        replace(LAYER, head_dim=64, rope="halves", rope_shape=(12, 13, 2, 48), dtype=HALF),
        training=False,
    ),
    "heads of 128": layer(ONE_LAUNCH, replace(LAYER, head_dim=128, heads=1), training=False),
    "one token": layer(ONE_LAUNCH, replace(LAYER, grid=(1, 1)), training=False),
    "five heads": layer(SHORT, replace(LAYER, heads=5, width=40), "triton"),
    "short and masked": Variant(
        SHORT,
        Case((21,), 4, 2, 72, HALF, causal=True, key_lengths=(21, 0, 7, 20), lse=True),
        mask=(4, 1, 1, 21),
        dropout_p=0.25,
    ),
    "long windows": layer(
        ("qkv_forward", *STREAMING, *NORM_ROPE), replace(RAGGED, grid=(7, 9, 7), width=136)
    ),
    "long, heads of 128, halves": layer(
        ("qkv_forward", "streaming_forward"),
        Case((200,), 1, 1, 128, HALF, causal=True, rope="halves", norm=True),
        training=False,
    ),
    "Wan": Variant(ACROSS, Case((37,), 1, 20, 128, BF16, rope="adjacent", qk_norm=WAN)),
    "a layer norm across heads of 72, halves": Variant(
        ACROSS,
        Case((19,), 2, 3, 72, HALF, rope="halves", qk_norm=NormCase("layer", "across", None, "q")),
    ),
    "Flux, separate weights": layer(
        ("qkv_forward", *NORM_ROPE),
        Case((140,), 1, 4, 128, BF16, key_heads=2, rope="adjacent", norm=True, width=136,
             separate="weight bias"),
    ),
    "CogVideoX, short": layer(
        (*ONE_LAUNCH, "short_backward"), replace(LAYER, head_dim=64, norm=False, qk_norm=COGVIDEOX)
    ),
    "grouped heads in one launch": layer(
        (*ONE_LAUNCH, *NORM_ROPE),
        replace(LAYER, heads=4, key_heads=2, norm=False, qk_norm=COGVIDEOX),
    ),
    "grouped heads, causal": Variant(
        STREAMING, Case((300,), 1, 4, 64, BF16, causal=True, key_heads=2)
    ),
    "bias and dropout": Variant(
        (*STREAMING, "bias_gradient"),
        Case((150,), 2, 1, 72, BF16, key_lengths=(150, 70)),
        bias=(1, 1, 150, 150),
        dropout_p=0.25,
    ),
    "softcap": Variant(STREAMING, replace(PLAIN, heads=1, causal=True, softcap=2.0)),
    "softcap, short": layer((*ONE_LAUNCH, "short_backward"), replace(LAYER, softcap=2.0, width=72)),
    "softcap, float32": Variant(SHORT, Case((9,), 2, 2, 24, softcap=4.0)),
    "padding mask": Variant(STREAMING[:1], PLAIN, mask=(1, 1, 1, 140), training=False),
    "odd address": Variant(STREAMING[:1], replace(PLAIN, layout="offset"), training=False),
    "offsets past 2^31": Variant(
        STREAMING[:1], PLAIN, training=False, place=functools.partial(far, axis=1)
    ),
    "float32": Variant(SHORT, Case((9,), 2, 2, 24, rope="adjacent")),
    "sm_80, temporal": layer(ONE_LAUNCH, LAYER, training=False, arch=80),
    "sm_80, long": Variant(STREAMING, replace(PLAIN, heads=1), arch=80),
}  # fmt: skip


def results(function, tensors, training, dtype=None):
    if training:
        return evaluate(function, tensors, dtype)
    given = {name: t if dtype is None else t.to(dtype) for name, t in tensors.items()}
    return {"output": function(**given)}


@functools.cache
def outcome(name):
    """(the names of the kernels that ran, the worst error)."""
    variant, case = VARIANTS[name], VARIANTS[name].case
    torch.manual_seed(0)
    options = case.options()
    if variant.layer:
        op, tensors, options = "attention_block", case.block(), options | case.block_options()
    else:
        op, options["return_lse"] = "attention", case.lse
        tensors = {key: variant.place(tensor) for key, tensor in case.qkv().items()}
    if variant.bias:
        tensors["bias"] = case.random(*variant.bias)
    if variant.mask:
        options["bias"] = torch.rand(variant.mask) < 0.7

    formula = functools.partial(case.assembled(getattr(reference, op), formula=True), **options)
    if p := variant.dropout_p:  # without windows, a token's number is its place
        sizes = case.samples, case.heads, *case.grid, *case.grid
        places = torch.meshgrid(*(torch.arange(n).int() for n in sizes), indexing="ij")
        torch.manual_seed(1)
        kept = dropout.keep_mask(dropout.new_seed(torch.device("cpu")), p, *places)
        formula = functools.partial(formula, dropped=kept / (1 - p))

    def ours(**given):
        torch.manual_seed(1)
        return case.assembled(getattr(seqfuse, op))(**given, **options, dropout_p=p)

    with ptxrun.compiled(variant.arch) as runs, seqfuse.use_backend(variant.backend):
        got = results(ours, tensors, variant.training)
    plain, truth = (results(formula, tensors, variant.training, t) for t in (None, torch.float64))
    return {run.kernel for run in runs}, worst_error(got, plain, truth, case.dtype)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        pytest.param(kernel, name, marks=pytest.mark.xdist_group(f"variant {number}"))
        for number, (name, variant) in enumerate(VARIANTS.items())
        for kernel in variant.kernels
    ],
)
def test_against_float64(kernel, name):
    kernels, error = outcome(name)
    assert kernel in kernels
    assert error.share <= 1, error


def test_two_streams_of_two_samples():
    """Each stream's kernels read and write its own rows of tensors that hold both."""
    layer = randomised(seqfuse.nn.JointAttention(136, 1, head_dim=64, context_dim=72, qk_norm=True))
    tensors = {"x": PLAIN.random(2, 130, 136), "context": PLAIN.random(2, 9, 72)}
    with ptxrun.compiled() as runs, seqfuse.use_backend("fused"):
        check_joint(layer.to(BF16), tensors, rope=seqfuse.Rope.sequence(139, 64))
    assert {"qkv_forward", "linear_forward", *NORM_ROPE} <= {run.kernel for run in runs}


def test_no_kernel_is_left_out():
    checked = {kernel for variant in VARIANTS.values() for kernel in variant.kernels}
    elsewhere = {"ring_merge", "sparse_bias_gradient", "relative_gradient"}  # see test_patterns.py
    assert checked | elsewhere == set(KERNELS)


@pytest.mark.parametrize("with_factors", [False, True])
def test_ring_merge_against_float64(with_factors):
    shape = 2, 37, 3
    outs, lses = torch.randn(3, *shape, 72).bfloat16(), 5 * torch.randn(3, *shape)
    lses[0, 0, 0], lses[:, 1, 1] = -torch.inf, -torch.inf  # no keys so far, and none at all
    factors = torch.randint(1, 9, shape).float() if with_factors else None

    def merged(merge, dtype):
        zeros = torch.zeros(shape, dtype=dtype)
        running = RunningSoftmax(torch.zeros(*shape, 72, dtype=dtype), zeros - torch.inf, zeros)
        for out, lse in zip(outs, lses, strict=True):
            merge(TritonBackend(), running, Attended(out, lse.to(dtype)), factors)
        return running._asdict()

    with ptxrun.compiled() as runs:
        got = merged(TritonBackend.merge, torch.float32)
    plain, truth = (merged(Backend.merge, dtype) for dtype in (torch.float32, torch.float64))
    assert [run.kernel for run in runs] == ["ring_merge"] * 3
    assert worst_error(got, plain, truth, torch.float32).share <= 1


@pytest.mark.xdist_group("plain half")
def test_scores_near_a_billion():
    """A fused multiply-add keeps digits of a score that the row's maximum has lost."""
    q, k, v = Case((200,), 1, 1, 64, HALF).qkv().values()
    q, k = 15_000 * q.clamp(-4, 4), 15_000 * k.clamp(-4, 4)
    with ptxrun.compiled(), seqfuse.use_backend("triton"):
        out = seqfuse.attention(q, k, v)
    torch.testing.assert_close(out, reference.attention(q.double(), k.double(), v.double()).half())


@pytest.mark.xdist_group("plain half")
def test_a_repeated_launch_skips_tritons_binder_at_any_length(monkeypatch):
    def attend(length):
        tensors = Case((length,), 1, 1, 64, HALF).qkv()
        with ptxrun.compiled(), seqfuse.use_backend("triton"):
            out = seqfuse.attention(**tensors)
        torch.testing.assert_close(out, reference.attention(**tensors), atol=3e-3, rtol=0)

    attend(200)
    monkeypatch.setattr(launch, "compile_for", None)
    for length in (129, 144, 256):
        attend(length)


def test_launches_that_need_other_code_have_other_signatures():
    seen = []

    class Noting(launch.Launcher):
        def run(self, kernel, tile, programs, arguments):
            seen.append(specialisation.signature(kernel, tile, arguments))

    changes = {"layout": "offset"}, {"layout": "padded"}, {"dtype": HALF}, {"causal": True}
    changes += {"head_dim": 64}, {"key_heads": 1}, {"key_lengths": (9,)}, {}
    with ptxrun.compiled(), launch.using(Noting()), seqfuse.use_backend("triton"):
        for case in (replace(PLAIN, **change) for change in changes):
            seqfuse.attention(**case.qkv(), **case.options())
    assert len(set(seen)) == len(changes)
