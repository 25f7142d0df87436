import copy

import pytest
import rotary_embedding_torch
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.compat import opensora
from seqfuse.compat.opensora import Attention, RotaryEmbedding, SeqParallelAttention
from seqfuse.layout.cache import TABLES
from tests.support import BACKENDS, DEVICE
from tests.support.compare import cotangent, evaluate
from tests.support.ranks import on_ranks
from tests.support.sharded import average_gradients


def compare_with_serial(serial, parallel, inputs, dim, loss, limits):
    """Open-Sora's convention: split "down", gather "up", and average parameter gradients."""
    group = dist.group.WORLD
    opensora.set_sequence_parallel_group(group)
    parallel.load_state_dict(serial.state_dict())
    results = []
    # Every rank ends with the same gathered results, so a large case is compared on one only.
    compares = dist.get_rank() == 0 or inputs[0].numel() < 10**7
    for module in (parallel.to(DEVICE), serial.to(DEVICE))[: 1 + compares]:
        x, *others = leaves = [t.to(DEVICE, copy=True).requires_grad_() for t in inputs]
        if module is parallel:
            x = opensora.split_forward_gather_backward(x, group, dim, "down")
        if dim == 2:  # [B, T, S, C] to [B·S, T, C], and back
            y = module(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)
        else:
            y = module(x, *others)
        if module is parallel:
            y = opensora.gather_forward_split_backward(y, group, dim, "up")
        (y.mean() if loss == "mean" else (y * cotangent(y)).sum()).backward()
        if module is parallel:
            average_gradients(module)
        results.append((y.detach(), [t.grad for t in (*leaves, *module.parameters())]))
    if not compares:
        return
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-5, atol=1e-6)
    for got, expected in zip(results[0][1], results[1][1], strict=True):
        # A random cotangent gives large sums, so there the error is measured against their size.
        atol = limits if loss == "mean" else 1e-5 * expected.abs().max().item()
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=atol)


def acceptance(width, heads, shape, dim, kernel_size, temporal, backend, loss):
    options = {"num_heads": heads, "qkv_bias": True, "kernel_size": kernel_size}
    layers = Attention(width, **options), SeqParallelAttention(width, **options, temporal=temporal)
    with seqfuse.use_backend(backend):
        compare_with_serial(*layers, [torch.randn(*shape, width)], dim, loss, 1e-7)


WINDOW = (8, 8, -1)
FULL = [
    ((3, 128), 1, None, False),
    ((3, 16, 8), 2, None, True),
    ((3, 12, 40, 30), 1, WINDOW, False),
    ((3, 12, 40, 30), 1, WINDOW, True),
]
REDUCED = [
    ((2, 132), 1, None, False),
    ((3, 16, 8), 2, None, True),
    ((1, 12, 3, 2), 1, WINDOW, False),
    ((2, 12, 9, 1), 1, WINDOW, True),
]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["mean", "random"])
@pytest.mark.parametrize("case", FULL, ids=str)
def test_acceptance_at_full_size(case, loss):
    on_ranks(4, acceptance, 1152, 16, *case, "torch", loss)


@pytest.mark.slow(except_for=2)
@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("loss", ["mean", "random"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", REDUCED, ids=str)
def test_acceptance(case, backend, loss):
    on_ranks(4, acceptance, 48, 4, *case, backend, loss)


def cross_acceptance(backend, loss):
    layers = [
        cls(256, 4)
        for cls in (opensora.MultiHeadCrossAttention, opensora.SeqParallelMultiHeadCrossAttention)
    ]
    with seqfuse.use_backend(backend):
        compare_with_serial(
            *layers, [torch.randn(4, 64, 256), torch.randn(4, 32, 256)], 1, loss, 1e-7
        )


@pytest.mark.slow(except_for=2)
@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("loss", ["mean", "random"])
@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_cross_attention_acceptance(backend, loss):
    on_ranks(4, cross_acceptance, backend, loss)


def uneven_shards(options, called):
    opensora.set_sequence_parallel_group(dist.group.WORLD)
    method = RotaryEmbedding(4).rotate_queries_or_keys
    options = options | {"num_heads": 2, "qk_norm": True, "rope": method}
    serial = Attention(24, **options).to(DEVICE)
    rope = (lambda t, **keywords: method(t, **keywords)) if called else method
    parallel = SeqParallelAttention(24, **options | {"rope": rope}).to(DEVICE)
    parallel.load_state_dict(serial.state_dict())

    def run(layer, x):
        if "kernel_size" in options:
            return layer(x, 1.5)
        return layer(x.flatten(1, 3), 1.5, x.shape[1], 3).view(x.shape)

    tensors = {"x": torch.randn(2, 5, 3, 2, 24).to(DEVICE)}  # rows of 2, 2, 1 and 0
    torch.testing.assert_close(
        evaluate(lambda x: seqfuse.gather(run(parallel, seqfuse.split(x, 1)), 1), tensors),
        evaluate(lambda x: run(serial, x), tensors),
    )


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("options", [{}, {"kernel_size": (3, 2, -1), "shift_window": True}])
def test_uneven_shards_with_global_positions(options, legacy, called):
    on_ranks(4, uneven_shards, options | {"qk_norm_legacy": legacy}, called)


def test_parts_of_odd_width_pair_their_own_channels():
    """A head of 20 is cut into 7, 7 and 6, so the second part's pairs begin at channel 7."""
    rotary = RotaryEmbedding(4)
    layer = Attention(20, 1, rope=rotary.rotate_queries_or_keys)
    x = torch.randn(1, 3, 4, 2, 20)

    def turn(t):
        parts = zip(t.split(7, -1), (3, 1, 2), (None, 2.0, 2.0), strict=True)
        turned = [
            rotary.rotate_queries_or_keys(p.movedim(a, -2), s).movedim(-2, a) for p, a, s in parts
        ]
        return torch.cat(turned, -1).flatten(1, 3)

    q, k, v = layer.qkv(x).chunk(3, -1)
    out = torch.nn.functional.scaled_dot_product_attention(turn(q), turn(k), v.flatten(1, 3))
    torch.testing.assert_close(layer(x.flatten(1, 3), 2.0, 3, 4), layer.proj(out))


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"theta": 50}, True),
        ({"interpolate_factor": 2.0}, False),
        ({"learned_freq": True}, False),
    ],
)
def test_rotary_embedding_torch(options, fused, launches):
    method = rotary_embedding_torch.RotaryEmbedding(8, **options).to(DEVICE).rotate_queries_or_keys
    layer, called = (Attention(24, 2, rope=f).to(DEVICE) for f in (method, lambda t: method(t)))
    called.load_state_dict(layer.state_dict())
    x = torch.randn(2, 9, 24).to(DEVICE)
    with seqfuse.use_backend("fused"):
        y = layer(x)
    assert ("block_forward" in launches) == fused
    torch.testing.assert_close(y, called(x))


def test_angles_stay_exact_in_a_bf16_model():
    rotary, t = RotaryEmbedding(24, cache_if_possible=False), torch.randn(300, 24)
    expected = rotary_embedding_torch.RotaryEmbedding(24).rotate_queries_or_keys(t)
    assert list(rotary.state_dict()) == ["freqs"]
    torch.testing.assert_close(rotary.bfloat16().rotate_queries_or_keys(t), expected)


def test_tables_are_cached_until_the_frequencies_change():
    rotary, x = RotaryEmbedding(4), torch.randn(1, 6, 8)
    layer = Attention(8, 2, rope=rotary.rotate_queries_or_keys)
    assert list(layer.state_dict()) == ["qkv.weight", "proj.weight", "proj.bias"]
    before, builds = layer(x), TABLES.builds
    assert torch.equal(layer(x), before)
    assert TABLES.builds == builds
    rotary.load_state_dict({"freqs": torch.tensor([0.3, 2.0])})
    assert not torch.allclose(layer(x), before)
    assert torch.equal(layer(x), copy.deepcopy(layer)(x))


def test_a_custom_norm_is_called():
    layer, x = Attention(8, 2, qk_norm=True, norm_layer=torch.nn.LayerNorm), torch.randn(2, 5, 8)
    q, k, v = layer.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    out = torch.nn.functional.scaled_dot_product_attention(layer.q_norm(q), layer.k_norm(k), v)
    torch.testing.assert_close(layer(x), layer.proj(out.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("option", ["attn_drop", "proj_drop"])
def test_dropout_only_in_training(option):
    x = torch.randn(2, 6, 8)
    layers = (
        Attention(8, 2, **{option: 0.5}),
        opensora.MultiHeadCrossAttention(8, 2, **{option: 0.5}),
    )
    for layer, arguments in zip(layers, ((x,), (x, x)), strict=True):
        assert not torch.equal(layer(*arguments), layer(*arguments))
        assert torch.equal(layer.eval()(*arguments), layer(*arguments))


def test_refusals():
    rope = RotaryEmbedding(4).rotate_queries_or_keys
    with pytest.warns(UserWarning, match="shift_window"):
        Attention(8, 2, shift_window=True)
    for name, call in [
        ("kernel_size", lambda: Attention(8, 2, kernel_size=(-1, 2, 2), rope=rope)),
        ("kernel_size", lambda: Attention(8, 2, kernel_size=(2, 2, -1))(torch.ones(1, 4, 8))),
        ("H·W", lambda: Attention(24, 2, rope=rope)(torch.ones(1, 7, 24), None, 2, 3)),
        ("rope", lambda: Attention(12, 2, rope=rope)(torch.ones(1, 6, 12), None, 2, 3)),
        (
            "mask",
            lambda: opensora.MultiHeadCrossAttention(8, 2)(
                torch.ones(2, 3, 8), torch.ones(1, 5, 8), [2, 2]
            ),
        ),
    ]:
        with pytest.raises(ValueError, match=name):
            call()


def group_is_looked_up_on_each_call():
    opensora.set_sequence_parallel_group(None)
    assert opensora.get_sequence_parallel_group() is None
    layer, x = SeqParallelAttention(8, 2), torch.ones(1, 3, 8)
    with pytest.raises(ValueError, match="set_sequence_parallel_group"):
        layer(x)
    opensora.set_sequence_parallel_group(dist.group.WORLD)
    assert opensora.get_sequence_parallel_group() is dist.group.WORLD
    assert layer(x).shape == x.shape
    with pytest.raises(ValueError, match="x must be"):
        layer(torch.ones(1, 3, 8 + dist.get_rank()))
    with pytest.raises(ValueError, match="disagree on the shape of x"):
        layer(torch.ones(1 + dist.get_rank(), 3, 8))


def test_group_is_looked_up_on_each_call():
    on_ranks(2, group_is_looked_up_on_each_call)


def communication():
    group, rank = dist.group.WORLD, dist.get_rank()
    everyone, grads = torch.randn(2, 2, 2, 4, 6).to(DEVICE)
    for scale, factor in (("up", 2), ("down", 0.5), (1.0, 1), (None, 1)):
        x = everyone[0].clone().requires_grad_()
        opensora.split_forward_gather_backward(x, group, 1, scale).backward(
            grads[0].chunk(2, 1)[rank]
        )
        torch.testing.assert_close(x.grad, grads[0] * factor)
        x = everyone[0].chunk(2, 1)[rank].clone().requires_grad_()
        opensora.gather_forward_split_backward(x, group, 1, scale).backward(grads[rank])
        torch.testing.assert_close(x.grad, grads[rank].chunk(2, 1)[rank] * factor)
    for scatter, gather in ((2, 1), (1, 2), (0, -1), (1, 1)):
        x = everyone[rank].clone().requires_grad_()
        y = opensora.all_to_all(x, group, scatter, gather)
        assert torch.equal(y, torch.cat([t.chunk(2, scatter)[rank] for t in everyone], gather))
        y.backward(y)
        assert torch.equal(x.grad, x)
    with pytest.raises(ValueError, match="do not divide"):
        opensora.split_forward_gather_backward(torch.ones(3), group, 0)
    with pytest.raises(ValueError, match="grad_scale"):
        opensora.split_forward_gather_backward(torch.ones(4), group, 0, 0.5)


def test_communication():
    on_ranks(2, communication)
