"""Train a small video transformer block on a sharded sequence, and compare with one device.

    torchrun --standalone --nproc-per-node 2 examples/video_block.py

With GPUs it trains in bfloat16 over NCCL, on the backends that `auto` picks. Without, it uses gloo
and interprets the `fused` kernels, in float32.
"""

import copy
import os
import sys
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import seqfuse


class Size(NamedTuple):
    # T, H, W. The ranks share out H, which need not divide, nor line up with the windows.
    grid: tuple[int, int, int]
    dim: int
    heads: int
    head_parts: tuple[int, int, int]  # the channels that turn with T, H and W


ON_GPUS = Size((8, 23, 40), 1152, 16, (24, 24, 24))
ON_CPUS = Size((2, 11, 12), 64, 4, (4, 6, 6))
TEXT_LENGTH, STEPS = 7, 4
# Of the error against one device in float32, relative to the largest value.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


class VideoBlock(nn.Module):
    """Spatial, windowed, temporal and cross attention on `[B, T, H, W, C]`."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size, dim, heads = size, size.dim, size.heads
        self.spatial = seqfuse.nn.SelfAttention(dim, heads, window=(1, -1, -1), qk_norm=True)
        self.windowed = seqfuse.nn.SelfAttention(dim, heads, window=(-1, 8, 8), qk_norm=True)
        self.temporal = seqfuse.nn.SelfAttention(dim, heads, window=(-1, 1, 1), qk_norm=True)
        self.cross = seqfuse.nn.CrossAttention(dim, heads)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, text: Tensor, sizes: list[int] | None = None) -> Tensor:
        grid, dim, heads, head_parts = self.size
        video = seqfuse.Rope.axial(grid, head_parts, device=x.device)
        time = seqfuse.Rope.axial(grid, (dim // heads, 0, 0), device=x.device)
        x = x + self.spatial(self.norm(x), rope=video, shard_sizes=sizes)
        x = x + self.windowed(self.norm(x), rope=video, shard_sizes=sizes)
        x = x + self.temporal(self.norm(x), rope=time)
        return x + self.cross(self.norm(x), text, [TEXT_LENGTH])


def shard(block: VideoBlock) -> VideoBlock:
    """A copy that takes shards of H. Each already holds whole temporal groups, and all the text."""
    block = copy.deepcopy(block)
    block.spatial.parallel = block.windowed.parallel = seqfuse.SequenceParallel(dim=2, chunks=2)
    return block


def loss_of(output: Tensor, video: Tensor, text: Tensor) -> Tensor:
    return nn.functional.mse_loss(output, video + 0.5 * text.mean(1))


def sharded_step(
    block: VideoBlock, video: Tensor, text: Tensor, sizes: list[int], dtype: torch.dtype
) -> Tensor:
    """Forward and backward. Every rank gets the whole output, and the whole gradients."""
    with torch.autocast(video.device.type, dtype, enabled=dtype != torch.float32):
        shards = block(seqfuse.split(video, 2, sizes=sizes), text, sizes)
    output = seqfuse.gather(shards, 2, sizes=sizes)
    loss_of(output, video, text).backward()
    for parameter in block.parameters():  # what DistributedDataParallel does
        dist.all_reduce(parameter.grad)
        parameter.grad /= len(sizes)
    return output.detach()


def note_stages(block: VideoBlock, launches: list[str]) -> dict[str, slice]:
    """From now on, note which of `launches` belong to each layer's latest forward."""
    stages: dict[str, slice] = {}
    for name in ("spatial", "windowed", "temporal", "cross"):
        layer = block.get_submodule(name)
        layer.register_forward_pre_hook(
            lambda *_, n=name: stages.update({n: slice(len(launches), None)})
        )
        layer.register_forward_hook(
            lambda *_, n=name: stages.update({n: slice(stages[n].start, len(launches))})
        )
    return stages


def relative_error(got: list[Tensor], expected: list[Tensor]) -> float:
    got, expected = (torch.cat([t.flatten() for t in ts]) for ts in (got, expected))
    return ((got - expected).abs().max() / expected.abs().max()).item()


def train(size: Size, device: torch.device, launches: list[str], steps: int = STEPS) -> bool:
    """Whether every step matched one device, and the loss fell."""
    ranks, (grid, dim, heads, _) = dist.get_world_size(), size
    say = print if dist.get_rank() == 0 else lambda *_: None
    sizes = [(grid[1] + rank) // ranks for rank in reversed(range(ranks))]
    if device.type == "cuda":
        backend, dtype = "auto", torch.bfloat16
        say(f"{ranks} x {torch.cuda.get_device_name()} over NCCL, with compiled Triton kernels.")
    else:
        backend, dtype = "fused", torch.float32
        say(f"No GPU: {ranks} gloo ranks interpret the Triton kernels. This shows no speed.")
    say(f"Grid {grid}, width {dim}, {heads} heads, {dtype}, backend {backend}.")
    say(f"H is sharded as {sizes}.\n")

    torch.manual_seed(0)  # every rank starts from the same weights and data
    single = VideoBlock(size).to(device)
    block = shard(single)
    video, text = torch.randn(1, *grid, dim).to(device), torch.randn(1, TEXT_LENGTH, dim).to(device)
    optimizer = torch.optim.SGD(block.parameters(), lr=2.0)
    stages, losses, errors = note_stages(block, launches), [], []

    say("step      loss   error against one device: output  gradients")
    for step in range(steps):
        with seqfuse.use_backend(backend):
            output = sharded_step(block, video, text, sizes, dtype)
        with seqfuse.use_backend("torch"):
            expected = single(video, text)
        loss_of(expected, video, text).backward()
        grads = [[p.grad for p in model.parameters()] for model in (block, single)]
        errors += [relative_error([output], [expected]), relative_error(*grads)]
        losses.append(loss_of(output, video, text).item())
        say(f"{step:4}  {losses[-1]:8.5f}  {errors[-2]:33.1e}  {errors[-1]:9.1e}")
        optimizer.step()
        single.load_state_dict(block.state_dict())
        for model in (block, single):
            model.zero_grad()

    say("\nTriton launches on rank 0, per step:")
    for stage, span in {**stages, "backward": slice(stages["cross"].stop, None)}.items():
        exchange = ranks > 1 and getattr(getattr(block, stage, None), "parallel", None)
        listed = ", ".join(f"{count} {name}" for name, count in Counter(launches[span]).items())
        say(f"  {stage:9} {listed}{'; exchanges with the other ranks' if exchange else ''}")
    agree = all(error < TOLERANCE[dtype] for error in errors)
    say(f"\n{'OK' if agree else 'FAILED'}: the largest error must be below {TOLERANCE[dtype]}.")
    return agree and losses[-1] < losses[0]


def main() -> int:
    on_gpus, device = torch.cuda.is_available(), torch.device("cpu")
    if on_gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    from seqfuse.kernels.runtime.launch import recording

    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or exchanges queue behind compute
    dist.init_process_group("nccl" if on_gpus else "gloo")
    with recording() as launches:
        passed = train(ON_GPUS if on_gpus else ON_CPUS, device, launches)
    dist.barrier()  # gloo may abort at exit if its last collective is still being torn down
    dist.destroy_process_group()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
