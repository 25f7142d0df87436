"""`MultiheadAttention` against torch's module, on one device."""

import copy
import inspect
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import seqfuse
from seqfuse.layout.dropout import keep_mask, new_seed
from seqfuse.nn import MultiheadAttention
from tests.support import BACKENDS, DEVICE, TRITON_BACKENDS, reference
from tests.support.compare import assert_accurate, evaluate
from tests.support.environment import run_code
from tests.support.multihead import Call, check, draw

both_paths = pytest.mark.parametrize("need_weights", [False, True])


def pair(*arguments, **options):
    """Ours and torch's, with the same parameters, none of them zero."""
    stock = nn.MultiheadAttention(*arguments, **options, device=DEVICE)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours = MultiheadAttention(*arguments, **options, device=DEVICE)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def random(*shape):
    return torch.randn(shape).to(DEVICE)


@pytest.mark.parametrize("seed", range(200))
def test_random_calls(seed, launches):
    with seqfuse.use_backend("torch"):
        check(draw(seed))
    assert launches == []


@pytest.mark.more(except_for=15)
@pytest.mark.parametrize("seed", range(200, 240))
@pytest.mark.parametrize("backend", TRITON_BACKENDS)
def test_random_calls_on_the_kernels(backend, seed, launches):
    call = draw(seed)
    with seqfuse.use_backend(backend):
        check(call)
    appends = call.add_bias_kv or call.add_zero_attn
    fused = backend == "fused" and call.sharing == "qkv" and not appends
    learns_mask = call.key_padding_mask == "float" or (
        call.attn_mask == "float" and not call.causal
    )
    attention = [name for name in launches if name not in ("linear_forward", "qkv_forward")]
    if call.need_weights:
        assert launches == []
        return
    assert (launches[0] in ("block_forward", "qkv_forward")) == fused
    assert attention[0] in ("block_forward", "short_forward", "streaming_forward")
    backward = set(attention[1:]) - {"bias_gradient"}
    assert backward in ({"short_backward"}, {"streaming_dq", "streaming_dkdv"})
    assert len(attention) == 1 + len(backward) + learns_mask


@pytest.mark.parametrize("batch_first", [False, True])
def test_inference_takes_one_launch(batch_first, launches):
    call = Call(batch_first=batch_first)
    with seqfuse.use_backend("fused"), torch.no_grad():
        call.run(call.layer(), **call.inputs())
    assert launches == ["block_forward"]


@pytest.mark.more
def test_pytorchs_own_samples():
    # Importing it freezes torch.backends' flags and reseeds, so it gets a process of its own.
    run_code("""
import torch, seqfuse, tests.support
from torch.testing._internal.common_modules import module_db
(info,) = [info for info in module_db if info.module_cls is torch.nn.MultiheadAttention]
samples = info.module_inputs_func(info, "cpu", torch.float32, True, True)
assert len(samples) >= 64
for number, sample in enumerate(samples):
    layers = []
    for kind in (seqfuse.nn.MultiheadAttention, torch.nn.MultiheadAttention):
        torch.manual_seed(number)
        layers.append(kind(*sample.constructor_input.args, **sample.constructor_input.kwargs))
    args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
    expected = sample.reference_fn(layers[0], *args, **kwargs)
    torch.testing.assert_close(layers[0](*args, **kwargs), tuple(expected))
    for need_weights in (True, False):
        results = []
        for layer in layers:
            with seqfuse.use_backend("fused" if number % 8 == 7 else "torch"):
                out, weights = layer(*args, **kwargs, need_weights=need_weights)
            grads = torch.autograd.grad(out.sum(), [*args, *layer.parameters()])
            results.append((out, weights, grads))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
""")


def test_signatures():
    for method in ("__init__", "forward"):
        ours, stock = (
            [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
            for f in (getattr(MultiheadAttention, method), getattr(nn.MultiheadAttention, method))
        )
        assert [entry for entry in ours if entry[0] != "parallel"] == stock


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"add_bias_kv": True, "kdim": 6}])
def test_same_state_from_the_same_seed(options):
    results = []
    for kind in (MultiheadAttention, nn.MultiheadAttention):
        torch.manual_seed(3)
        layer = kind(8, 2, **options)
        results.append((layer.state_dict(), torch.get_rng_state(), layer._qkv_same_embed_dim))
    assert list(results[0][0]) == list(results[1][0])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def blocked(*shape, dtype=torch.bool):
    return torch.zeros(shape, dtype=dtype)


UNBATCHED = {"query": torch.ones(3, 8), "key": torch.ones(5, 8), "value": torch.ones(5, 8)}


@both_paths
@pytest.mark.parametrize(
    ("name", "options", "changes"),
    [
        ("query", {}, {"query": torch.ones(3, 2, 2, 8)}),
        ("query", {}, {"query": torch.ones(3, 2, 6)}),
        ("query", {}, {"query": torch.ones(3, 2, 8).double()}),
        ("query", {}, {"query": torch.ones(3, 2, 8).long()}),
        ("key", {}, {"key": torch.ones(5, 8)}),
        ("key", {}, {"key": torch.ones(5, 3, 8), "value": torch.ones(5, 3, 8)}),
        ("key", {}, {"key": torch.ones(5, 2, 6), "value": torch.ones(5, 2, 6)}),
        ("key", {"kdim": 6}, {}),
        ("value", {"vdim": 6}, {}),
        ("value", {}, {"value": torch.ones(4, 2, 8)}),
        ("value", {}, {"value": torch.ones(5, 2, 6)}),
        ("attn_mask", {}, {"attn_mask": blocked(5)}),
        ("attn_mask", {}, {"attn_mask": blocked(1, 5)}),
        ("attn_mask", {}, {"attn_mask": blocked(2, 3, 5)}),
        ("attn_mask", {}, {"attn_mask": blocked(2, 2, 3, 5)}),
        ("attn_mask", {}, {"attn_mask": blocked(3, 5, dtype=torch.int64)}),
        ("attn_mask", {"add_bias_kv": True}, {"attn_mask": blocked(3, 6)}),
        ("attn_mask", {}, UNBATCHED | {"attn_mask": blocked(4, 3, 5)}),
        ("attn_mask", {}, UNBATCHED | {"attn_mask": blocked(3, 4)}),
        ("key_padding_mask", {}, {"key_padding_mask": blocked(5)}),
        ("key_padding_mask", {}, {"key_padding_mask": blocked(1, 5)}),
        ("key_padding_mask", {}, {"key_padding_mask": blocked(2, 4)}),
        ("key_padding_mask", {}, {"key_padding_mask": blocked(2, 5, dtype=torch.uint8)}),
        ("key_padding_mask", {}, UNBATCHED | {"key_padding_mask": blocked(1, 5)}),
    ],
)
def test_bad_calls_raise_torchs_types(name, options, changes, need_weights):
    good = {"query": torch.ones(3, 2, 8), "key": torch.ones(5, 2, 8), "value": torch.ones(5, 2, 8)}
    arguments = good | changes | {"need_weights": need_weights}
    with pytest.raises((AssertionError, RuntimeError)) as stock:
        nn.MultiheadAttention(8, 2, **options)(**arguments)
    with pytest.raises(stock.type, match=name):
        MultiheadAttention(8, 2, **options)(**arguments)


@pytest.mark.parametrize(
    ("kind", "message", "arguments", "parallel"),
    [
        (ValueError, "greater than 0", (0, 2), None),
        (AssertionError, "divisible", (8, 3), None),
        (TypeError, "parallel must be", (8, 2), True),
        (ValueError, "parallel.dim", (8, 2), seqfuse.SequenceParallel(dim=2)),
    ],
)
def test_bad_constructions(kind, message, arguments, parallel):
    with pytest.raises(kind, match=message):
        MultiheadAttention(*arguments, parallel=parallel)


def test_dropout_of_the_default_call_follows_torchs():
    results, x = [], random(5, 2, 8)
    for layer in pair(8, 2, dropout=0.4):
        torch.manual_seed(1)
        results.append(
            evaluate(lambda x, f=layer: f(x, x, x, average_attn_weights=False), {"x": x})
        )
    assert (results[0]["output 1"] == 0).any()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_in_the_kernels(backend):
    layer, _ = pair(8, 2, dropout=0.5, batch_first=True)
    torch.manual_seed(1)
    places = torch.meshgrid(
        *[torch.arange(n).int().to(DEVICE) for n in (3, 2, 5, 5)], indexing="ij"
    )
    dropped = 2 * keep_mask(new_seed(DEVICE), 0.5, *places)

    def ours(x):
        torch.manual_seed(1)
        return layer(x, x, x, need_weights=False)[0]

    def theirs(x):
        weights = (p.to(x.dtype) for p in layer.parameters())
        return reference.attention_block(x, *weights, 2, dropped=dropped)

    with seqfuse.use_backend(backend):
        assert_accurate(ours, theirs, {"x": random(3, 5, 8)})


@both_paths
@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_query_without_keys_gives_the_output_bias(dtype, backend, need_weights):
    layer, x = pair(8, 2, batch_first=True)[0], random(2, 4, 8).requires_grad_()
    padding = torch.zeros(2, 4, dtype=dtype, device=DEVICE)
    padding[0] = True if dtype == torch.bool else -torch.inf
    with seqfuse.use_backend(backend):
        out, weights = layer(x, x, x, padding, need_weights)
    out.square().sum().backward()
    torch.testing.assert_close(out[0], layer.out_proj.bias.expand(4, 8))
    assert weights is None or not weights[0].any()
    assert not x.grad[0].any()
    assert all(t.grad.isfinite().all() for t in (x, *layer.parameters()))


@both_paths
@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_of_large_finite_numbers_attends_uniformly(lowest, backend, need_weights):
    """The reference is torch's explicit softmax, since its fused kernel gets dV wrong here."""
    (layer, stock), mask = pair(8, 2), torch.zeros(4, 4, device=DEVICE)
    mask[1] = lowest
    tensors = {"x": random(4, 2, 8)}
    with seqfuse.use_backend(backend):
        got = evaluate(lambda x: layer(x, x, x, None, need_weights, mask)[0], tensors)
    torch.testing.assert_close(
        got, evaluate(lambda x: stock(x, x, x, None, True, mask)[0], tensors)
    )


@both_paths
@pytest.mark.parametrize("padding", [None, torch.zeros(2, 5, dtype=torch.bool, device=DEVICE)])
def test_a_false_causal_hint_is_treated_as_torch_treats_it(padding, need_weights):
    q, kv, mask = random(3, 2, 8), random(5, 2, 8), random(3, 5) > 1
    results = [f(q, kv, kv, padding, need_weights, mask, is_causal=True) for f in pair(8, 2)]
    torch.testing.assert_close(*results)


def test_a_trusted_hint_ignores_even_the_shape_of_the_mask():
    x, options = random(3, 2, 8), {"attn_mask": random(9, 9), "is_causal": True}
    torch.testing.assert_close(*[f(x, x, x, need_weights=False, **options) for f in pair(8, 2)])


@both_paths
@pytest.mark.parametrize("causal", ["hint", "alone"])
@pytest.mark.parametrize("padding", [None, "float"])
def test_causal_with_appended_keys(padding, causal, need_weights):
    call = Call(queries=6, keys=4, sharing="kv", add_bias_kv=True, add_zero_attn=True)
    check(replace(call, key_padding_mask=padding, causal=causal, need_weights=need_weights))


def test_a_float_padding_mask_is_fused(launches):
    with seqfuse.use_backend("fused"):
        check(Call(key_padding_mask="float"))
    assert launches[0] == "block_forward"


@both_paths
def test_a_float32_mask_on_a_bfloat16_layer(need_weights):
    layer, stock = (f.bfloat16() for f in pair(8, 2))
    x, mask = random(4, 2, 8).bfloat16(), random(4, 4)
    out, weights = layer(x, x, x, None, need_weights, mask)
    torch.testing.assert_close(out, stock(x, x, x, None, False, mask)[0], rtol=0.02, atol=0.02)
    assert weights is None or weights.dtype == torch.bfloat16


@both_paths
@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("sharing", ["qkv", "kv"])
@pytest.mark.parametrize("size", ["samples", "queries", "keys"])
def test_empty_sizes(size, sharing, backend, need_weights):
    with seqfuse.use_backend(backend):
        check(replace(Call(sharing=sharing, need_weights=need_weights), **{size: 0}))


@both_paths
def test_dropout_of_one(need_weights):
    x = random(4, 2, 8)
    torch.testing.assert_close(*[f(x, x, x, None, need_weights) for f in pair(8, 2, dropout=1.0)])


@both_paths
def test_a_pruned_or_hooked_out_proj_is_called(need_weights):
    (layer, stock), x, calls = pair(8, 2), random(4, 2, 8), []
    prune.l1_unstructured(layer.out_proj, "weight", 0.5)
    layer.out_proj.register_forward_hook(lambda module, args, out: calls.append(out.shape))
    stock.out_proj.weight.data *= layer.out_proj.weight_mask
    for _ in range(2):  # a pruned weight that is read without its hook fails the second time
        out = layer(x, x, x, None, need_weights)[0]
        out.sum().backward()
        torch.testing.assert_close(out, stock(x, x, x)[0])
    assert calls == [x.shape] * 2


class Doubled(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return 2 * weight


@both_paths
def test_a_parametrized_weight_is_computed_once_per_call(need_weights):
    layers, x = pair(8, 2), random(4, 2, 8)
    counters = Doubled(), Doubled()
    for _ in range(2):
        for layer, counter in zip(layers, counters, strict=True):
            if not parametrize.is_parametrized(layer):
                parametrize.register_parametrization(layer, "in_proj_weight", counter)
            layer.parametrizations.in_proj_weight.original.data += 0.1
            counter.calls = 0
        torch.testing.assert_close(*[f(x, x, x, None, need_weights) for f in layers])
        assert counters[0].calls == 1


def test_the_default_call_has_higher_derivatives():
    layer, stock = (f.double() for f in pair(4, 2, add_bias_kv=True))
    x, mask = random(3, 2, 4).double().requires_grad_(), random(3, 3).double().requires_grad_()

    def call(x, mask):
        return layer(x, x, x, attn_mask=mask)

    assert torch.autograd.gradcheck(call, (x, mask), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, (x, mask))
    per_sample = [
        torch.vmap(torch.func.grad(lambda x, f=f: f(x, x, x)[0].square().sum()), 1)(x)
        for f in (layer, stock)
    ]
    torch.testing.assert_close(*per_sample)


def test_the_kernels_refuse_a_second_derivative():
    layer, x = pair(4, 2)[0], random(3, 2, 4).requires_grad_()
    out = layer(x, x, x, need_weights=False)[0]
    with pytest.raises(RuntimeError, match="seqfuse"):
        torch.autograd.grad(out.square().sum(), x, create_graph=True)[0].sum().backward()


@both_paths
@pytest.mark.parametrize("add_bias_kv", [False, True])
def test_autocast(add_bias_kv, need_weights):
    layers, x, mask = pair(8, 2, add_bias_kv=add_bias_kv), random(4, 2, 8), random(4, 4)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = [f(x, x, x, None, need_weights, mask) for f in layers]
        mixed = layers[0](x.bfloat16(), x, x, None, need_weights, mask)
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)  # the dtypes too
    torch.testing.assert_close(mixed, results[1], rtol=0.02, atol=0.02)
    results[0][0].sum().backward()
    assert layers[0].in_proj_weight.grad.dtype == torch.float32


@both_paths
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant, need_weights):
    layer, tensors, results = pair(8, 2, dropout=0.3)[0], {"x": random(4, 2, 8)}, []

    def plain(x):
        return layer(x, x, x, need_weights=need_weights)[0]

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(plain, x, use_reentrant=reentrant)

    for function in (plain, checkpointed):
        torch.manual_seed(1)
        results.append(evaluate(function, tensors))
    torch.testing.assert_close(*results)


@both_paths
def test_built_on_the_meta_device(need_weights):
    with torch.device("meta"):
        layer, x = MultiheadAttention(8, 2), torch.empty(4, 2, 8)
        layer(x, x, x, torch.empty(2, 4), need_weights)[0].sum().backward()
    assert layer.in_proj_weight.grad.shape == (24, 8)
    stock, x = pair(8, 2)[1], random(4, 2, 8)
    layer.to_empty(device=DEVICE).load_state_dict(stock.state_dict())
    results = [f(x, x, x, None, need_weights) for f in (copy.deepcopy(layer), stock)]
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("average", [False, True])
def test_nested_tensors(average):
    x = torch.nested.nested_tensor([random(3, 8), random(5, 8)])
    layers = [f.eval() for f in pair(8, 2, batch_first=True)]
    with torch.no_grad():
        results = [f(x, x, x, average_attn_weights=average) for f in layers]
    torch.testing.assert_close(*[(out.unbind(), weights) for out, weights in results])
    with pytest.raises(AssertionError, match="nested query"):
        layers[0](x, x, x, blocked(2, 5))
    with pytest.raises(AssertionError, match="key is nested"):
        layers[0](random(2, 5, 8), x, x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@both_paths
def test_nested_cross_attention_in_training(need_weights):
    layer, stock = pair(8, 2, batch_first=True)

    def ours(x, text):
        q, kv = (torch.nested.as_nested_tensor([t[:2], t[2:]]) for t in (x, text))
        return layer(q, kv, kv, need_weights=need_weights)[0].unbind()

    def theirs(x, text):
        return tuple(stock(x[s], text[s], text[s])[0] for s in (slice(2), slice(2, None)))

    tensors = {"x": random(3, 8), "text": random(7, 8)}
    torch.testing.assert_close(evaluate(ours, tensors), evaluate(theirs, tensors))
