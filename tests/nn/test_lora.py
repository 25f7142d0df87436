"""peft's LoRA trains through the modules, on one device and on shards."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn

import seqfuse
from seqfuse.compat import opensora
from tests.support import DEVICE
from tests.support.ranks import on_ranks
from tests.support.sharded import average_gradients


class Model(nn.Module):
    """peft looks for its targets among a model's children."""

    def __init__(self, layer, need_weights=False):
        super().__init__()
        self.layer, self.need_weights = layer.to(DEVICE), need_weights

    def forward(self, x, text):
        if hasattr(self.layer, "in_proj_weight"):
            return self.layer(x, x, x, need_weights=self.need_weights)[0]
        if hasattr(self.layer, "kv_linear"):
            return self.layer(x, text, [2, 3])
        return self.layer(x)


def adapted(model, targets):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def adapters(model):
    return [p for p in model.parameters() if p.requires_grad]


def inputs():
    return torch.randn(2, 7, 16).to(DEVICE), torch.randn(1, 5, 16).to(DEVICE)


def train(model, x, text, sharded):
    """Three steps: the outputs, and the adapters' gradients."""
    optimizer, history = torch.optim.SGD(adapters(model), 1e-3), []
    for _ in range(3):
        y = seqfuse.gather(model(seqfuse.split(x, 1), text), 1) if sharded else model(x, text)
        optimizer.zero_grad()
        nn.functional.mse_loss(y, x).backward()
        if sharded:
            average_gradients(model)
        optimizer.step()
        assert all(p.grad.any() for p in adapters(model))
        history.append((y.detach(), [p.grad.clone() for p in adapters(model)]))
    assert nn.functional.mse_loss(history[-1][0], x) < nn.functional.mse_loss(history[0][0], x)
    return history


def multihead(parallel, backend, need_weights, convert_first):
    stock = Model(nn.MultiheadAttention(16, 2, batch_first=True), need_weights)
    model, tensors = copy.deepcopy(stock), inputs()
    model = adapted(seqfuse.convert(model, parallel) if convert_first else model, ["layer"])
    model = model if convert_first else seqfuse.convert(model, parallel)
    stock = adapted(stock, ["layer"])
    stock.load_state_dict(model.state_dict())
    assert len(adapters(model)) == 4
    with seqfuse.use_backend(backend):
        got = train(model, *tensors, parallel is not None)
    torch.testing.assert_close(got, train(stock, *tensors, False))


@pytest.mark.parametrize(
    "options", [("torch", True, True), ("torch", False, False), ("fused", False, True)], ids=str
)
def test_multihead_attention_trains_as_torchs_does(options):
    multihead(None, *options)
    on_ranks(3, multihead, seqfuse.SequenceParallel(), *options)


def rope():
    return opensora.RotaryEmbedding(8).rotate_queries_or_keys


CROSS, SELF = ["q_linear", "kv_linear", "proj"], ["qkv", "proj"]
LAYERS = {
    "CrossAttention": (lambda: seqfuse.nn.CrossAttention(16, 2), CROSS),
    "Attention": (lambda: opensora.Attention(16, 2, qk_norm=True, rope=rope()), SELF),
    "MultiHeadCrossAttention": (lambda: opensora.MultiHeadCrossAttention(16, 2), CROSS),
    "SeqParallelAttention": (
        lambda: opensora.SeqParallelAttention(16, 2, qk_norm=True, rope=rope()),
        SELF,
    ),
    "SeqParallelMultiHeadCrossAttention": (
        lambda: opensora.SeqParallelMultiHeadCrossAttention(16, 2),
        CROSS,
    ),
}


@pytest.mark.parametrize("name", list(LAYERS)[:3])
def test_adapters_get_the_gradient_of_the_merged_weight(name):
    build, targets = LAYERS[name]
    model, (x, text) = adapted(Model(build()), targets), inputs()
    merged = copy.deepcopy(model).merge_and_unload().requires_grad_()
    wrappers = [model.base_model.model.layer.get_submodule(target) for target in targets]
    y = merged(x, text)
    weights = [merged.layer.get_submodule(target).weight for target in targets]
    by_weight = torch.autograd.grad(nn.functional.mse_loss(y, x), weights)
    deltas = [wrapper.get_delta_weight("default") for wrapper in wrappers]
    expected = torch.autograd.grad(deltas, adapters(model), by_weight)
    torch.testing.assert_close(train(model, x, text, False)[0], (y, expected))


def on_shards(name):
    build, targets = LAYERS[name]
    single, tensors = adapted(Model(build()), targets), inputs()
    model = copy.deepcopy(single)
    serial = getattr(opensora, name.removeprefix("SeqParallel"), seqfuse.nn.CrossAttention)
    single.base_model.model.layer.__class__ = serial
    opensora.set_sequence_parallel_group(dist.group.WORLD)
    torch.testing.assert_close(train(model, *tensors, True), train(single, *tensors, False))


@pytest.mark.parametrize("name", ["CrossAttention", *list(LAYERS)[3:]])
def test_shards_train_as_one_device_does(name):
    on_ranks(3, on_shards, name)


def test_an_adapter_on_out_proj_alone_trains():
    """torch's module never calls `out_proj`, so there such an adapter has no effect."""
    layer = seqfuse.nn.MultiheadAttention(16, 2, batch_first=True)
    model, tensors = adapted(Model(layer), ["out_proj"]), inputs()
    expected = copy.deepcopy(model).merge_and_unload()(*tensors)
    torch.testing.assert_close(train(model, *tensors, False)[0][0], expected)
