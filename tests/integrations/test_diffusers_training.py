"""`parallelize` with checkpointing, LoRA, DDP, FSDP2 and the compiler."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.integrations.diffusers import parallelize
from tests.integrations.models import assert_as_on_one_device, build, results, with_lora
from tests.support import DEVICE
from tests.support.ranks import on_ranks

FAMILIES = ["wan: per token", "cogvideox: rotary", "latte"]
EMPTY = (2, 1, 2)  # on three ranks, for all of them


def blocks_of(model):
    return [module for module in model.modules() if hasattr(module, "attn1")]


def _checkpointed(name, reentrant):
    stock, inputs = build(name)
    other = build(name, (2, 1, 1))[1]
    model = parallelize(copy.deepcopy(stock))
    calls = []
    blocks_of(model)[0].attn1.register_forward_pre_hook(lambda *_: calls.append(1))
    model.enable_gradient_checkpointing(
        partial(checkpoint, use_reentrant=True) if reentrant else None
    )

    def then_another_shape(**arguments):
        output = model(**arguments)
        model(**other)
        return output

    got = results(model, inputs, then_another_shape, average=True)
    assert len(calls) == 3
    assert_as_on_one_device(got, stock, inputs)


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_checkpointing_recomputes_with_the_shards_of_its_own_call(name, reentrant):
    on_ranks(3, _checkpointed, name, reentrant)


def _lora(name, first, wrap):
    stock, inputs = build(name, EMPTY)
    model = copy.deepcopy(stock)
    model = parallelize(with_lora(model, wrap)) if first else with_lora(parallelize(model), wrap)
    stock = with_lora(stock, wrap)
    if name != "latte":
        inputs["attention_kwargs"] = {"scale": 0.5}
    got = results(model, inputs, average=True)
    assert any("attn1.to_q.lora_A" in key and value.any() for key, value in got.items())
    assert_as_on_one_device(got, stock, inputs)


@pytest.mark.parametrize(("first", "wrap"), [(True, True), (False, False)])
@pytest.mark.parametrize("name", FAMILIES)
def test_lora_before_or_after(name, first, wrap):
    on_ranks(3, _lora, name, first, wrap)


def _ddp(name, first):
    stock, inputs = build(name, EMPTY)
    model = copy.deepcopy(stock)
    wrap = partial(torch.nn.parallel.DistributedDataParallel, bucket_cap_mb=0.01)
    wrapped = parallelize(wrap(model)) if first else wrap(parallelize(model))
    results(model, inputs, wrapped)  # DDP finds a parameter without a gradient in the next step
    assert_as_on_one_device(results(model, inputs, wrapped), stock, inputs)


def _fsdp(name, first):
    from torch.distributed.fsdp import fully_shard

    stock, inputs = build(name, EMPTY)
    model = copy.deepcopy(stock) if first else parallelize(copy.deepcopy(stock))
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh)
    if first:
        parallelize(model)
    model.enable_gradient_checkpointing()
    assert_as_on_one_device(results(model, inputs), stock, inputs)


@pytest.mark.more(except_for=4)
@pytest.mark.parametrize("wrapper", [_ddp, _fsdp])
@pytest.mark.parametrize(
    ("name", "first"), [*((name, False) for name in FAMILIES), (FAMILIES[0], True)]
)
def test_data_parallel_wrappers_need_no_setting(wrapper, name, first):
    on_ranks(3, wrapper, name, first)


def _compiled(name, backend, grid, checkpointing):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    stock, inputs = build(name, grid)
    model, counter = parallelize(copy.deepcopy(stock)), CompileCounterWithBackend(backend)
    if checkpointing:
        model.enable_gradient_checkpointing()
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    different = inputs | {"hidden_states": inputs["hidden_states"] + dist.get_rank()}
    for _ in range(2):
        with pytest.raises(ValueError, match="ranks disagree on hidden_states"):
            results(model, different, compiled)
        got = results(model, inputs, compiled, average=True)
    assert counter.frame_count == 1
    assert_as_on_one_device(got, stock, inputs)


@pytest.mark.more
def test_one_graph_that_also_compares_the_inputs():
    on_ranks(3, _compiled, "wan", "eager", (2, 2, 5), False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "grid", "checkpointing"),
    [("aot_eager", EMPTY, True), ("inductor", (2, 2, 5), False)],
)
@pytest.mark.parametrize("name", FAMILIES)
def test_compiled_whole(name, backend, grid, checkpointing):
    on_ranks(3, _compiled, name, backend, grid, checkpointing)


def _compiled_with_new_shapes(name, whole):
    torch.compiler.reset()
    stock = build(name)[0]
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    model = parallelize(copy.deepcopy(stock), seqfuse.SequenceParallel(mesh))
    for module in [model] if whole else blocks_of(model):
        module.compile(fullgraph=True, backend="aot_eager")
    for grid in ((2, 2, 5), (2, 4, 4)):  # the second is compiled with symbolic sizes
        inputs = build(name, grid)[1]
        assert_as_on_one_device(results(model, inputs, average=True), stock, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_compiled_with_new_shapes(name, whole):
    on_ranks(3, _compiled_with_new_shapes, name, whole)
