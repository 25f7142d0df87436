"""A whole model under DDP, FSDP2 and distributed checkpoints: that of `examples/train_fsdp.py`."""

import functools
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import seqfuse
from examples import train_fsdp
from examples.train_fsdp import Denoiser, batch
from seqfuse.ops.strategies import observed
from tests.support import DENSE_STRATEGIES, DEVICE
from tests.support.ranks import on_ranks


@functools.cache
def mesh_of(*shape):
    names = ("data", "sequence") if len(shape) == 2 else None
    return init_device_mesh(DEVICE.type, shape, mesh_dim_names=names)


def seeded(*arguments):
    torch.manual_seed(0)
    return Denoiser(*arguments).to(DEVICE, torch.float64)


def fsdp(model, mesh, kinds=train_fsdp.Block, **options):
    for module in (*(m for m in model.modules() if isinstance(m, kinds)), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def recomputed(model):
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return model


def compiled(model):
    torch.compiler.reset()
    for block in model.blocks:
        block.attention.compile(fullgraph=True, backend="aot_eager")
    return model


ENGINES = {
    "DDP": lambda model, mesh: DistributedDataParallel(model),
    "FSDP2": lambda model, mesh: fsdp(model, mesh_of(4)),
    "HSDP": fsdp,
    "FSDP2 on each linear": lambda model, mesh: fsdp(model, mesh_of(4), torch.nn.Linear),
    "FSDP2, recomputed": lambda model, mesh: fsdp(recomputed(model), mesh_of(4)),
    "FSDP2, compiled": lambda model, mesh: fsdp(compiled(model), mesh_of(4)),
    "FSDP2 in bf16": lambda model, mesh: fsdp(
        model, mesh_of(4), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ),
}


def own_samples(mesh, *videos):
    return (v.chunk(mesh["data"].size())[mesh["data"].get_local_rank()] for v in videos)


def gradient_error(model, single):
    """The largest over the parameters, relative to each one's gradient."""
    errors = []
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        errors.append((grad - theirs.grad).norm() / theirs.grad.norm())
    return torch.stack(errors).max().item()


def against_one_device(engine, strategy, shape=(2, 2), height=7):
    """The error after two accumulated batches, and whether the projections were fused."""
    mesh, single, fused = mesh_of(*shape), seeded(), set()
    model = ENGINES[engine](seeded(mesh["sequence"], strategy), mesh)
    for step in range(2):
        videos = [v[:, :, :height].to(DEVICE, torch.float64) for v in batch(step)]
        mse_loss(single(videos[0]), videos[1]).backward()
        noisy, clean = own_samples(mesh, *videos)
        with observed(lambda like, call, extras: fused.add(call.shapes.projections)):
            mse_loss(model(noisy).double(), clean).backward()
    return gradient_error(model, single), fused


@pytest.mark.parametrize(
    ("engine", "strategy"),
    [
        *(("FSDP2", strategy) for strategy in DENSE_STRATEGIES),
        *(
            (engine, "auto")
            for engine in ("DDP", "HSDP", "FSDP2 on each linear", "FSDP2, recomputed")
        ),
        pytest.param("FSDP2, compiled", "auto", marks=pytest.mark.slow),
    ],
)
def test_every_parameter_gets_the_single_device_gradient(engine, strategy):
    for error, fused in on_ranks(4, against_one_device, engine, strategy):
        assert error < 1e-12
        assert fused == {engine != "FSDP2 on each linear"}


@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
def test_a_rank_with_no_tokens_joins_the_mean(engine):
    assert all(e < 1e-12 for e, _ in on_ranks(4, against_one_device, engine, "auto", (1, 4), 3))


def test_mixed_precision_under_fsdp():
    for error, fused in on_ranks(4, against_one_device, "FSDP2 in bf16", "auto"):
        assert 1e-4 < error < 8 * torch.finfo(torch.bfloat16).eps
        assert fused == {True}


def loss_on_shards():
    """Nothing is gathered: the mean of the ranks' losses is the loss."""
    mesh, single = mesh_of(2, 2), seeded()
    model, sizes = DistributedDataParallel(seeded(mesh["sequence"])), [3, 4]
    videos = [v.to(DEVICE, torch.float64) for v in batch(0)]
    mse_loss(single(videos[0]), videos[1]).backward()
    noisy, clean = own_samples(mesh, *videos)
    with mock.patch.object(seqfuse, "gather", lambda x, *_: x):
        errors = model(noisy) - seqfuse.split(clean, 2, mesh["sequence"], sizes)
    (errors.square().sum() * len(sizes) / clean.numel()).backward()
    return gradient_error(model, single)


def test_a_loss_on_uneven_shards():
    assert max(on_ranks(4, loss_on_shards)) < 1e-12


def losses(shape, steps, folder=None):
    return dict(train_fsdp.train(mesh_of(*shape), steps, folder))


@pytest.fixture(scope="module")
def plain_curve():
    """With no process group, no FSDP and no `parallel`."""
    torch.manual_seed(0)
    model, curve = Denoiser().to(DEVICE), {}
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(8):
        noisy, clean = (v.to(DEVICE) for v in batch(step))
        loss = mse_loss(model(noisy), clean)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve[step] = loss.item()
    assert curve[7] < curve[0] / 2
    return curve


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize("shape", [(1, 1), (2, 2)], ids=str)
def test_the_same_loss_curve(shape, plain_curve):
    assert on_ranks(shape[0] * shape[1], losses, shape, 8)[0] == pytest.approx(plain_curve, 1e-4)


@pytest.mark.more
def test_a_checkpoint_moves_between_world_sizes(tmp_path, plain_curve):
    """Each leg goes on along the curve only with the weights, the moments and the step."""
    curve = on_ranks(4, losses, (2, 2), 2, tmp_path)[0]
    curve |= on_ranks(1, losses, (1, 1), 3, tmp_path)[0]
    curve |= on_ranks(4, losses, (1, 4), 3, tmp_path)[0]
    assert curve == pytest.approx(plain_curve, 1e-4)


@pytest.mark.slow
def test_the_example_under_torchrun(tmp_path, plain_curve):
    ranks = min(2, torch.cuda.device_count() or 2)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
    command += [str(ranks), train_fsdp.__file__, "--steps", "3", "--checkpoint", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    printed = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert printed == pytest.approx([plain_curve[step] for step in range(3)], 1e-4)
    assert (tmp_path / ".metadata").exists()
