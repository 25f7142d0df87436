"""`parallelize_attention` against the same model on one device."""

import copy
import io
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.comm.executor import Runtime
from seqfuse.integrations import any_model
from seqfuse.integrations.diffusers import restore
from seqfuse.ops import api
from tests.integrations.models import assert_as_on_one_device, build, results
from tests.support import DEVICE
from tests.support.ranks import on_ranks
from tests.support.traffic import traffic

EVERY_SIZE = mock.patch.object(any_model, "LEAST_PAIRS", 0)


class Attention(nn.Module):
    def __init__(self, heads=4, key_heads=4, keys=None, bias=None, **options):
        super().__init__()
        self.counts, self.keys, self.options = [heads, key_heads, key_heads], keys, options
        self.qkv, self.out = nn.Linear(8, 4 * sum(self.counts)), nn.Linear(4 * heads, 8)
        self.bias = None if bias is None else nn.Parameter(torch.randn(bias))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, 4)).transpose(1, 2).split(self.counts, 1)
        k, v = k[:, :, : self.keys], v[:, :, : self.keys]
        y = F.scaled_dot_product_attention(q, k, v, self.bias, enable_gqa=True, **self.options)
        return self.out(y.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, checkpointing=False, **options):
        super().__init__()
        self.layers = nn.ModuleList(Attention(**options) for _ in range(2))
        self.checkpointing = checkpointing

    def forward(self, hidden_states):
        x = hidden_states
        for layer in self.layers:
            x = x + (checkpoint(layer, x, use_reentrant=False) if self.checkpointing else layer(x))
        return x


def made(tokens, **options):
    return Model(**options).to(DEVICE), {"hidden_states": torch.randn(2, tokens, 8).to(DEVICE)}


def _random_case(seed):
    draw = random.Random(seed)
    tokens, key_heads = draw.choice([2, 13, 29]), draw.choice([1, 2, 3, 6])
    heads, keys = key_heads * draw.choice([1, 2]), draw.choice([tokens, tokens, tokens // 2 + 1])
    options = {"is_causal": True}
    if draw.random() < 0.6:
        options = {
            "bias": draw.choice([None, (heads, tokens, keys), (2, 1, 1, keys)]),
            "scale": 0.3,
        }
    stock, inputs = made(
        tokens, heads=heads, key_heads=key_heads, keys=keys, checkpointing=seed % 2, **options
    )
    strategy, chunks = draw.choice(["auto", "auto", "ulysses"]), draw.choice([None, 1, 2])
    parallel = seqfuse.SequenceParallel(strategy=strategy, chunks=chunks)
    model = seqfuse.parallelize_attention(copy.deepcopy(stock), parallel)
    with EVERY_SIZE:
        assert_as_on_one_device(results(model, inputs, average=True), stock, inputs)


@pytest.mark.slow(except_for=24)
@pytest.mark.parametrize("seed", range(40))
def test_random_cases(seed):
    on_ranks(3, _random_case, seed)


def _events(tokens):
    model, inputs = made(tokens, heads=1, key_heads=1)
    del model.layers[1]
    expected = model(**inputs)
    seqfuse.parallelize_attention(model, inputs="trust")
    events, start, attend = [], Runtime.start, api.attend

    def started(runtime, exchange):
        events.append("start")
        work = start(runtime, exchange)
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def attended(q, *others):
        events.append(q.shape[1])
        return attend(q, *others)

    with mock.patch.object(Runtime, "start", started), mock.patch.object(api, "attend", attended):
        output = model(**inputs)
        output.sum().backward()
    torch.testing.assert_close(output, expected)
    return events


def test_large_attention_is_shared_out_and_gathered_behind_the_next_chunk():
    forward, backward = [128, "start"] * 4 + ["wait"] * 4, ["start"] * 4 + ["wait"] * 4
    assert on_ranks(2, _events, 1024) == [forward + backward] * 2
    assert on_ranks(2, _events, 1023) == [[], []]


def _dropout_masks():
    layer = Attention(dropout_p=0.5).to(DEVICE)
    layer.out = nn.Identity()
    with torch.no_grad(), EVERY_SIZE:
        layer.qkv.weight[:32] = layer.qkv.bias[:] = 0  # every head has the same scores and values
        layer.qkv.weight[32:] = layer.qkv.weight[32:36].repeat(4, 1)
        model = seqfuse.parallelize_attention(layer, seqfuse.SequenceParallel(strategy="heads"))
        by_head = model(torch.randn(1, 20, 8).to(DEVICE)).unflatten(-1, (4, 4)).movedim(2, 0)
    return len(by_head.unique(dim=0)), torch.rand(1, device=DEVICE).item()


def test_equally_seeded_ranks_draw_different_masks_and_stay_equally_seeded():
    first, *others = on_ranks(3, _dropout_masks)
    assert first[0] == 4 and others == [first] * 2


class Widening(nn.Module):
    """Attention on float32 under autocast, with an input whose class must survive."""

    def forward(self, given):
        return F.scaled_dot_product_attention(*[given.first()] * 3)


class Given(dict):
    def first(self):
        return self["x"]


def _idle_under_autocast():
    model, given = Widening(), Given(x=torch.randn(1, 2, 9, 4).to(DEVICE))
    parallel = seqfuse.SequenceParallel(strategy="heads")
    with torch.autocast(DEVICE.type, torch.bfloat16), EVERY_SIZE:
        expected = model(given)
        seqfuse.parallelize_attention(model, parallel, inputs="broadcast", modules=[model])
        torch.testing.assert_close(model(given), expected)


def test_a_rank_without_heads_under_autocast():
    on_ranks(3, _idle_under_autocast)


def _torch_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    stock = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(DEVICE).eval()
    model, x = seqfuse.parallelize_attention(copy.deepcopy(stock)), torch.randn(2, 9, 8).to(DEVICE)
    torch.save(model, saved := io.BytesIO())
    model = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    with torch.no_grad(), EVERY_SIZE:
        with seqfuse.explain() as records:
            torch.testing.assert_close(model(x), stock(x))
        with traffic() as sent:
            assert torch.equal(restore(model)(x), stock(x))
    assert records and not sent


def test_torchs_own_layers_leave_their_fast_path():
    on_ranks(3, _torch_encoder)


def _other_libraries():
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        vocab_size=8, hidden_size=24, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    llama = LlamaModel(config).to(DEVICE), {"input_ids": torch.randint(8, (2, 11)).to(DEVICE)}
    for stock, inputs in (llama, build("cosmos")):
        model = seqfuse.parallelize_attention(copy.deepcopy(stock))
        with EVERY_SIZE, seqfuse.explain() as records:
            got = results(model, inputs, average=True)
        assert records
        assert_as_on_one_device(got, stock, inputs)


@pytest.mark.more
def test_models_of_transformers_and_diffusers():
    on_ranks(3, _other_libraries)


def _compiled(backend):
    torch.compiler.reset()
    stock, inputs = made(7, is_causal=True)
    model = seqfuse.parallelize_attention(copy.deepcopy(stock))
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with EVERY_SIZE:
        assert_as_on_one_device(results(model, inputs, compiled, average=True), stock, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend):
    on_ranks(2, _compiled, backend)


def _errors():
    model, inputs = made(6)
    x, share = inputs["hidden_states"], seqfuse.parallelize_attention
    for options, error, message in [
        ({"parallel": seqfuse.SequenceParallel(strategy="ring")}, ValueError, "got 'ring'"),
        ({"parallel": seqfuse.SequenceParallel(dim=2)}, ValueError, "leave parallel.dim"),
        ({"inputs": "compare"}, ValueError, "inputs must be one of"),
        ({"modules": [Attention]}, TypeError, "the modules themselves"),
        ({"modules": [Attention()]}, ValueError, "not in the model"),
    ]:
        with pytest.raises(error, match=message):
            share(model, **options)
    assert "forward" not in vars(model)
    with pytest.raises(TypeError, match="Model met no attention"):
        share(model, modules=[model.layers[0].out])(x)
    with pytest.raises(ValueError, match="disagree on hidden_states"):
        share(model)(x + dist.get_rank())
    with pytest.raises(TypeError, match="0 is parallel or converted already"):
        share(nn.Sequential(model))
    with EVERY_SIZE:
        got = share(model, inputs="broadcast", modules=model.layers)(x + dist.get_rank())
    torch.testing.assert_close(got, restore(model)(x))


def test_errors_and_modes():
    on_ranks(3, _errors)
