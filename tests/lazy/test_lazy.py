import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from bench.measure import peak_bytes
from seqfuse import Rope
from seqfuse.lazy.context import LazyTensor
from seqfuse.nn import LazyInitContext

materialize = LazyInitContext.materialize


class Determined(nn.Module):
    """No value is random, so it must come out as it does eagerly."""

    def __init__(self, real):
        super().__init__()
        self.linear, self.tied = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.tied.weight = self.linear.weight
        nn.init.eye_(self.linear.weight)
        self.linear.weight.data[1:3].mul_(3)
        self.before = nn.Parameter(self.linear.weight.detach().clone(), requires_grad=False)
        with torch.no_grad():
            self.linear.weight[0, 1] = 5
            self.linear.weight.add_(real)
        self.linear.bias.data = real * 2
        self.register_buffer("table", torch.arange(6.0).view(2, 3).t_())
        self.register_buffer("row", self.table[1], persistent=False)
        self.register_buffer("listed", torch.tensor([1.0, 2.0]).add_(1).unsqueeze_(0))
        self.register_buffer("chosen", torch.arange(5)[torch.arange(5) > 2])
        self.rates = [rate.item() for rate in torch.linspace(0, 1, 3)] + torch.ones(1).tolist()
        self.loose = [torch.ones(2).cumsum(0)]
        self.norm, self.rope = nn.BatchNorm1d(3), Rope.axial((2, 3), (2, 4))
        self.legacy = nn.Parameter(torch.Tensor(2, 2).fill_(4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ops_are_replayed_in_place(dtype):
    real = torch.arange(4.0)
    with LazyInitContext():
        model = Determined(real).to(dtype)
    parameters, eager, seen = list(model.parameters()), Determined(real).to(dtype), []
    assert all(isinstance(p, LazyTensor) and isinstance(p, nn.Parameter) for p in parameters)
    model.linear.bias.register_hook(seen.append)
    assert materialize(model) is model is materialize(model)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert {type(p) for p in parameters} == {nn.Parameter} and type(model.loose[0]) is torch.Tensor
    assert model.tied.weight is model.linear.weight and not model.before.requires_grad
    assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert_close((model.loose, model.rates, model.row), (eager.loose, eager.rates, eager.row))
    assert type(model.rope.cos) is torch.Tensor and torch.equal(model.rope.cos, eager.rope.cos)
    model.table.zero_(), eager.table.zero_()
    assert torch.equal(model.row, eager.row)
    model.linear(real.to(dtype)).sum().backward()
    assert model.linear.weight.grad is not None and len(seen) == 1


def test_nothing_is_allocated_until_a_layer_is_asked_for():
    model, cpu = nn.Sequential(), torch.device("cpu")

    def build():
        with LazyInitContext("cpu"):
            model.extend(nn.Linear(512, 512) for _ in range(8)).half()
            nn.init.trunc_normal_(model[7].weight, std=0.02)

    assert peak_bytes(build, cpu) < 2**16
    assert peak_bytes(lambda: materialize(model[0]), cpu) < 1.6 * 2**20
    assert isinstance(model[1].weight, LazyTensor)
    assert peak_bytes(lambda: materialize(model), cpu) < (3.5 + 1.1) * 2**20


def random_model():
    torch.manual_seed(3)
    with LazyInitContext():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        model = nn.Sequential(
            nn.Embedding(9, 16, 0), nn.TransformerEncoder(layer, 2), nn.GRU(16, 8)
        )
        nn.init.trunc_normal_(model[0].weight[1:], a=-0.5, b=0.5)
        nn.init.orthogonal_(model[2].weight_ih_l0.T, generator=torch.Generator().manual_seed(1))
    return model


def test_random_values_do_not_depend_on_the_order_or_touch_the_generator():
    first, second = random_model(), random_model()
    twin, state = copy.deepcopy(first), torch.get_rng_state()
    for layer in reversed(second):
        materialize(layer)
    for other in (materialize(twin), second):
        assert_close(materialize(first).state_dict(), other.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    table, matrix = first[0].weight, first[2].weight_ih_l0
    assert not table[0].any() and 0.4 < table.abs().max() <= 0.5
    assert_close(matrix.T @ matrix, torch.eye(16))
    assert not torch.equal(first[2].bias_ih_l0, first[2].bias_hh_l0)
    assert first(torch.tensor([[1, 2]]))[0].isfinite().all()


def test_a_checkpoint_can_be_loaded_before_materialising():
    dense = nn.Linear(3, 3)
    with LazyInitContext():
        early, late = nn.Linear(3, 3), nn.Linear(3, 3)
        dense.bias.data.copy_(torch.ones(3))  # real tensors are changed at once
    assert dense.bias.tolist() == [1, 1, 1]
    early.load_state_dict(dense.state_dict()), late.load_state_dict(dense.state_dict())
    assert_close(materialize(early).state_dict(), dense.state_dict())
    nn.init.zeros_(dense.weight)
    with pytest.raises(RuntimeError, match="changed in place since"):
        materialize(late)


def test_the_default_device_and_misuse():
    with LazyInitContext("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="cpu"))
        with pytest.raises(RuntimeError, match="do not nest"), LazyInitContext():
            pass
        assert isinstance(torch.ones(1, device="cpu"), LazyTensor)
    assert type(torch.ones(1)) is torch.Tensor and "LazyTensor" in repr(model[1].weight)
    with pytest.raises(TypeError, match="materialize first"):
        torch.save(model.state_dict(), io.BytesIO())
    assert [layer.weight.device.type for layer in materialize(model)] == ["meta", "cpu"]
    with pytest.raises(TypeError, match="module"):
        materialize(torch.ones(1))


def test_a_real_tensor_that_is_given_lazy_data_stays_real():
    layer = nn.Linear(2, 2)
    with LazyInitContext():
        layer.weight.data = torch.ones(2, 2) * 3
    assert layer.weight.untyped_storage().data_ptr() != 0
    assert layer.weight.tolist() == [[3, 3], [3, 3]]
