"""DTensor input on a mesh of data and sequence ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)

import seqfuse
from tests.support import DEVICE
from tests.support.cases import Case
from tests.support.ranks import on_ranks
from tests.support.sharded import average_gradients
from tests.support.traffic import traffic

CASE, OPTIONS = Case((5, 3), dtype=torch.float64), {"device": DEVICE, "dtype": torch.float64}
_meshes = {}


def mesh_of(*shape):
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh(DEVICE.type, shape, mesh_dim_names=("data", "sp"))
    return _meshes[shape]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(8, 8, **OPTIONS), nn.Linear(8, 8, **OPTIONS)
        self.fused = seqfuse.nn.SelfAttention(8, 2, window=(2, -1), qk_norm=True, **OPTIONS)
        self.hooked = seqfuse.nn.SelfAttention(8, 2, causal=True, **OPTIONS)
        self.hooked.qkv.register_forward_hook(lambda module, args, out: out * 2)
        self.cross = seqfuse.nn.CrossAttention(8, 2, **OPTIONS)

    def attend(self, x, text):
        return self.cross(x + self.hooked(self.fused(x)), text)


def whole_model(dim, compiled):
    mesh, single = mesh_of(2, 2), Model()
    model, x, text = copy.deepcopy(single), CASE.random(4, 5, 3, 8), CASE.random(4, 2, 8)
    single.after(single.attend(single.before(x), text)).square().mean().backward()

    torch.compiler.reset()
    attend = torch.compile(model.attend, fullgraph=True, backend="aot_eager")
    own_x, own_text = (t.chunk(2)[mesh["data"].get_local_rank()] for t in (x, text))
    shard, placements = seqfuse.split(model.before(own_x), dim, mesh["sp"]), (Shard(0), Shard(dim))
    spread = DTensor.from_local(shard, mesh, placements, shape=x.shape, stride=x.stride())
    y = (attend if compiled else model.attend)(spread, own_text)
    assert (y.placements, y.shape) == (placements, x.shape)
    model.after(seqfuse.gather(y, dim)).square().mean().backward()
    average_gradients(model)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, single)))


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize(("dim", "compiled"), [(1, False), (2, False), (1, True)])
def test_a_whole_model_gets_the_single_device_gradients(dim, compiled):
    on_ranks(4, whole_model, dim, compiled)


def attention(key_grid):
    mesh = mesh_of(1, 4)  # 5 rows on 4 ranks leave the last one empty
    tensors = Case((5, 3), key_grid=key_grid, dtype=torch.float64).qkv()
    spread = {n: distribute_tensor(t, mesh, [Replicate(), Shard(1)]) for n, t in tensors.items()}
    parallel = seqfuse.SequenceParallel(strategy="heads", chunks=1)
    with traffic() as sent:
        results = seqfuse.attention(**spread, return_lse=True, parallel=parallel)
    assert len(sent) == 5 + (key_grid is not None)  # only keys of their own need a size exchange
    expected = seqfuse.attention(**tensors, return_lse=True)
    torch.testing.assert_close([result.full_tensor() for result in results], list(expected))


@pytest.mark.parametrize("key_grid", [None, (9, 2)])
def test_attention(key_grid):
    on_ranks(4, attention, key_grid)


def replicated_parameters(hooked):
    mesh, x = mesh_of(2, 2), CASE.random(2, 6, 8)
    single = seqfuse.nn.SelfAttention(8, 2, qk_norm=True, **OPTIONS)
    if hooked:
        single.qkv.register_forward_hook(lambda module, args, out: out * 2)
    layer = distribute_module(copy.deepcopy(single), mesh)
    single(x).square().sum().backward()
    batch_only = hooked and torch.__version__ < "2.13"  # all that its nn.Linear takes
    spread = distribute_tensor(x, mesh, [Shard(0), Replicate() if batch_only else Shard(1)])

    def function(x):
        linears = layer.qkv.weight, layer.qkv.bias, layer.proj.weight, layer.proj.bias
        norms = {"q_norm_weight": layer.q_norm.weight, "k_norm_weight": layer.k_norm.weight}
        return seqfuse.attention_block(x, *linears, 2, **norms)

    for run in (layer,) if hooked else (layer, function):
        layer.zero_grad()
        run(spread).full_tensor().square().sum().backward()
        grads = [parameter.grad.full_tensor() for parameter in layer.parameters()]
        torch.testing.assert_close(grads, [parameter.grad for parameter in single.parameters()])


@pytest.mark.parametrize("hooked", [False, True])
def test_replicated_dtensor_parameters_get_complete_gradients(hooked):
    on_ranks(4, replicated_parameters, hooked)


def context():
    layer, mesh = seqfuse.nn.CrossAttention(8, 2, **OPTIONS), mesh_of(2, 2)
    x, text = CASE.random(2, 5, 8), CASE.random(2, 3, 8).requires_grad_()
    own = distribute_tensor(text.detach(), mesh, [Shard(0), Replicate()]).requires_grad_()
    layer(
        distribute_tensor(x, mesh, [Shard(0), Shard(1)]), own
    ).full_tensor().square().sum().backward()
    layer(x, text).square().sum().backward()
    torch.testing.assert_close(own.grad.full_tensor(), text.grad)


def test_a_context_is_sharded_on_its_batch_only():
    on_ranks(4, context)


def multihead(batch_first, need_weights):
    layer = seqfuse.nn.MultiheadAttention(8, 2, batch_first=batch_first, **OPTIONS)
    x, placements = CASE.random(3, 5, 8), [Shard(1 - batch_first), Shard(int(batch_first))]
    spread = distribute_tensor(x, mesh_of(2, 2), placements)
    results = layer(spread, spread, spread, need_weights=need_weights)
    expected = layer(x, x, x, need_weights=need_weights)
    torch.testing.assert_close(
        [r if r is None else r.full_tensor() for r in results], list(expected)
    )


@pytest.mark.parametrize(("batch_first", "need_weights"), [(False, True), (True, False)])
def test_multihead_attention(batch_first, need_weights):
    on_ranks(4, multihead, batch_first, need_weights)


def refusals():
    mesh, x = mesh_of(2, 2), CASE.random(2, 4, 4, 8)

    def run(placements, parallel=None, **options):
        layer = seqfuse.nn.SelfAttention(8, 2, parallel=parallel, **OPTIONS)
        layer(DTensor.from_local(x, mesh, placements), **options)

    rows, parallel = [Replicate(), Shard(1)], seqfuse.SequenceParallel
    for message, arguments, options in [
        ("on its batch and on one grid axis", ([Replicate(), Shard(3)],), {}),
        ("on its batch and on one grid axis", ([Partial(), Shard(1)],), {}),
        ("one dim of the mesh", ([Shard(1), Shard(2)],), {}),
        ("parallel must have dim=1", (rows, parallel(mesh["sp"], 2)), {}),
        ("the ranks of mesh dim 1", (rows, parallel(mesh["data"])), {}),
        ("needs a shard of the grid", ([Shard(0), Replicate()], parallel(mesh["sp"])), {}),
        ("shard_sizes must be the DTensor's", (rows,), {"shard_sizes": (5, 3)}),
        ("no replicated tokens", (rows,), {"replicated": (1, 0)}),
    ]:
        with pytest.raises(ValueError, match=message):
            run(*arguments, **options)
    spread = DTensor.from_local(x, mesh, rows)
    with pytest.raises(ValueError, match="k must have the mesh and placements"):
        seqfuse.attention(spread, x, x)
    with pytest.raises(TypeError, match="cannot be a DTensor here"):
        seqfuse.scaled_dot_product_attention(spread, spread, spread)
    with pytest.raises(TypeError, match="needs plain parameters"):
        distribute_module(seqfuse.nn.CrossAttention(8, 2, **OPTIONS), mesh)(spread, x)
    with pytest.raises(ValueError, match="on its batch and on one grid axis"):
        seqfuse.gather(spread, 2)
    dist.barrier()


def test_refusals():
    on_ranks(4, refusals)
