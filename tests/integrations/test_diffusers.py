"""A parallel model under every strategy, backend and dtype, and what it keeps of its interface."""

import copy
import inspect
import io
import random
import tempfile

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.integrations.diffusers import parallelize, restore
from seqfuse.layout.shards import chunk_sizes
from tests.integrations.models import (
    assert_as_on_one_device,
    build,
    compare,
    moved,
    results,
)
from tests.integrations.zoo import TEXT
from tests.support import DENSE_STRATEGIES, DEVICE, TRITON_BACKENDS
from tests.support.ranks import on_ranks
from tests.support.traffic import traffic

FAMILIES = ["wan", "cogvideox: rotary", "latte"]
VARIANTS = [
    "wan: image, spread, first and last, fused",
    "wan: per token",
    "cogvideox: rotary, 1.5, mask",
    "latte: boolean mask per patch",
    "flux: controlnet",
    "hunyuan: token replace",
    "qwen: edit",
    "mochi",
]


@pytest.mark.slow(except_for=4)
@pytest.mark.parametrize("strategy", [name for name in DENSE_STRATEGIES if name != "auto"])
@pytest.mark.parametrize("name", FAMILIES)
def test_strategies(name, strategy):
    on_ranks(3, compare, name, (2, 1, 4), seqfuse.SequenceParallel(strategy=strategy, chunks=2))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4, 5])
def test_random_cases(ranks):
    draw = random.Random(ranks)
    for name in VARIANTS:
        grid = [draw.randint(1, 3) for _ in range(3)]
        strategy = draw.choice([*DENSE_STRATEGIES, *["heads2xring2"] * (ranks == 4)])
        parallel = seqfuse.SequenceParallel(strategy=strategy)
        on_ranks(ranks, compare, name, grid, parallel)


def _on_backend(name, backend):
    from seqfuse.kernels.runtime.launch import recording

    with seqfuse.use_backend(backend), recording() as launches:
        compare(name, (2, 1, 2))
    return launches


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRITON_BACKENDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_triton_backends(name, backend):
    assert on_ranks(3, _on_backend, name, backend)[0]


def _in_half_precision(name, autocast):
    stock, inputs = build(name)
    if not autocast:
        stock, inputs = stock.to(torch.bfloat16), moved(inputs, torch.bfloat16)
    model = parallelize(copy.deepcopy(stock))
    cast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast)
    got = results(model, inputs, cast(model), average=True)
    assert_as_on_one_device(got, stock, inputs, torch.bfloat16, cast(stock))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16(name, autocast):
    on_ranks(3, _in_half_precision, name, autocast)


def _tokens_held(name):
    """The most tokens per sample that a feed-forward layer or the last projection is given."""
    model, inputs = build(name)
    parallelize(model)
    seen = []
    for path, module in model.named_modules():
        if path.endswith((".ff", ".ffn", "proj_out")):
            module.register_forward_pre_hook(lambda _, x: seen.append(x[0][..., 0].numel() // 2))
    with torch.inference_mode():
        model(**inputs)
    return max(seen)


def test_a_rank_holds_its_share():
    assert on_ranks(3, _tokens_held, "wan: image, per token") == list(chunk_sizes(20, 3))
    assert on_ranks(3, _tokens_held, "cogvideox") == [TEXT + n for n in chunk_sizes(20, 3)]
    assert on_ranks(3, _tokens_held, "latte") == [2 * n for n in chunk_sizes(10, 3)]


def _sent_by_latte():
    model, inputs = build("latte", (3, 2, 3))
    parallelize(model, seqfuse.SequenceParallel(strategy="windows"), inputs="trust")
    with torch.no_grad():
        model(**inputs)
        with traffic() as sent:
            output = model(**inputs).sample
    return sum(sent[:-1]), sent[-1] / output.numel()


def test_latte_sends_only_x_and_y_of_its_spatial_attention():
    layers, local = 2, 2 * 3 * 2 * 32  # samples, frames, own patches, channels
    assert on_ranks(3, _sent_by_latte) == [(layers * 2 * local * 2 // 3, 2 / 3)] * 3


def _interface(name):
    stock, inputs = build(name)
    model = copy.deepcopy(stock)
    parameters = list(model.parameters())
    assert parallelize(model) is model and parallelize(model) is model
    assert type(model) is type(stock) and repr(model) == repr(stock)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)

    with torch.inference_mode():
        expected, got = stock(**inputs), model(**inputs)
        assert type(got) is type(expected)
        torch.testing.assert_close(got.sample, expected.sample)
        first = list(inspect.signature(stock.forward).parameters)[:3]
        rest = {key: value for key, value in inputs.items() if key not in first}
        as_tuple = model(*(inputs[key] for key in first), **rest, return_dict=False)
        assert type(as_tuple) is tuple and torch.equal(*as_tuple, got.sample)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(folder).to(DEVICE)
    torch.testing.assert_close(loaded(**inputs).sample, expected.sample)

    saved = io.BytesIO()
    torch.save(model, saved)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    with torch.no_grad():
        model.proj_out.weight.zero_()
    for twin in twins:
        assert_as_on_one_device(results(twin, inputs, average=True), stock, inputs)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_keeps_its_interface_and_can_be_copied(name):
    on_ranks(3, _interface, name)


def _in_groups():
    """Ranks 0 and 1 share one video, and rank 2 has another to itself."""
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2])][dist.get_rank() // 2]
    torch.manual_seed(dist.get_rank() // 2)
    stock, inputs = build("wan")
    model = parallelize(parallelize(copy.deepcopy(stock)), seqfuse.SequenceParallel(group))
    got = results(copy.deepcopy(model), inputs, average=True, group=group)
    assert_as_on_one_device(got, stock, inputs)


def test_a_second_call_sets_another_group():
    on_ranks(3, _in_groups)


def _fused_afterwards(name):
    stock, inputs = build(name)
    model = parallelize(copy.deepcopy(stock))
    for change in ("fuse_qkv_projections", "unfuse_qkv_projections"):
        for one in (stock, model):
            torch.manual_seed(0)
            getattr(one, change)()
        assert_as_on_one_device(results(model, inputs, average=True), stock, inputs)


@pytest.mark.parametrize("name", ["wan: image", "cogvideox"])
def test_projections_may_be_fused_afterwards(name):
    on_ranks(3, _fused_afterwards, name)


def _with_cache(name, first):
    from diffusers import PyramidAttentionBroadcastConfig

    stock, inputs = build(name)
    model, fresh = copy.deepcopy(stock), copy.deepcopy(stock)
    config = PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500)
    stock.enable_cache(config)
    (model if first else parallelize(model)).enable_cache(config)
    if first:
        parallelize(model)
    with torch.no_grad():
        for _ in range(2):
            inputs["hidden_states"] = torch.randn_like(inputs["hidden_states"])
            expected = stock(**inputs).sample
            torch.testing.assert_close(model(**inputs).sample, expected)
        assert not torch.allclose(fresh(**inputs).sample, expected, atol=1e-3)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_attention_outputs_may_be_cached(name, first):
    on_ranks(3, _with_cache, name, first)


def _offloaded(first):
    from accelerate import cpu_offload

    stock, inputs = build("wan")
    grouped, sequential = (copy.deepcopy(stock if first else parallelize(stock)) for _ in range(2))
    restore(stock)
    grouped.enable_group_offload(DEVICE, num_blocks_per_group=1)
    cpu_offload(sequential, DEVICE)
    with torch.no_grad():
        for model in map(parallelize, (grouped, sequential)):
            torch.testing.assert_close(model(**inputs).sample, stock(**inputs).sample)


@pytest.mark.parametrize("first", [False, True])
def test_offloading_before_or_after(first):
    on_ranks(3, _offloaded, first)
