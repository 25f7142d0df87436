"""Train a small video transformer block on a sharded sequence, and compare with one device.

    torchrun --standalone --nproc-per-node 2 examples/video_block.py

With GPUs it uses NCCL and the compiled kernels. Without, it uses gloo and interprets them.
"""

import copy
import os
import sys
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn

import seqfuse

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

# T, H, W. The ranks share out H, which need not divide, nor line up with the windows.
GRID = (8, 23, 40) if ON_GPU else (2, 11, 12)
DIM, HEADS, HEAD_PARTS = (1152, 16, (24, 24, 24)) if ON_GPU else (64, 4, (4, 6, 6))
TEXT_LENGTH, STEPS, TOLERANCE = 7, 4, 1e-4


class VideoBlock(nn.Module):
    """Spatial, windowed, temporal and cross attention on `[B, T, H, W, C]`."""

    def __init__(self) -> None:
        super().__init__()
        self.spatial = seqfuse.nn.SelfAttention(DIM, HEADS, window=(1, -1, -1), qk_norm=True)
        self.windowed = seqfuse.nn.SelfAttention(DIM, HEADS, window=(-1, 8, 8), qk_norm=True)
        self.temporal = seqfuse.nn.SelfAttention(DIM, HEADS, window=(-1, 1, 1), qk_norm=True)
        self.cross = seqfuse.nn.CrossAttention(DIM, HEADS)
        self.norm = nn.LayerNorm(DIM)

    def forward(
        self, x: torch.Tensor, text: torch.Tensor, sizes: list[int] | None = None
    ) -> torch.Tensor:
        video = seqfuse.Rope.axial(GRID, HEAD_PARTS, device=x.device)
        time = seqfuse.Rope.axial(GRID, (DIM // HEADS, 0, 0), device=x.device)
        x = x + self.spatial(self.norm(x), rope=video, shard_sizes=sizes)
        x = x + self.windowed(self.norm(x), rope=video, shard_sizes=sizes)
        x = x + self.temporal(self.norm(x), rope=time)
        return x + self.cross(self.norm(x), text, [TEXT_LENGTH])


def shard(block: VideoBlock) -> VideoBlock:
    """A copy that takes shards of H. Each already holds whole temporal groups, and all the text."""
    block = copy.deepcopy(block)
    block.spatial.parallel = block.windowed.parallel = seqfuse.SequenceParallel(dim=2, chunks=2)
    return block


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


def relative_error(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    got, expected = (torch.cat([t.flatten() for t in ts]) for ts in (got, expected))
    return ((got - expected).abs().max() / expected.abs().max()).item()


def main(launches: list[str]) -> int:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    ranks = dist.get_world_size()
    say = print if dist.get_rank() == 0 else lambda *_: None
    sizes = [(GRID[1] + rank) // ranks for rank in reversed(range(ranks))]
    if ON_GPU:
        say(f"{ranks} x {torch.cuda.get_device_name()} over NCCL, with compiled Triton kernels.")
    else:
        say(f"No GPU: {ranks} gloo ranks interpret the Triton kernels. This shows no speed.")
    say(f"Grid {GRID}, width {DIM}, {HEADS} heads, float32; H is sharded as {sizes}.\n")

    torch.manual_seed(0)  # every rank starts from the same weights and data
    single = VideoBlock().to(device)
    block = shard(single)
    video, text = torch.randn(1, *GRID, DIM).to(device), torch.randn(1, TEXT_LENGTH, DIM).to(device)
    target = video + 0.5 * text.mean(1)
    optimizers = [torch.optim.SGD(model.parameters(), lr=2.0) for model in (block, single)]
    stages, losses, errors = note_stages(block, launches), [], []

    say("step      loss   error against one device: output  gradients")
    for step in range(STEPS):
        with seqfuse.use_backend("fused"):
            shards = block(seqfuse.split(video, 2, sizes=sizes), text, sizes)
        output = seqfuse.gather(shards, 2, sizes=sizes)
        loss = nn.functional.mse_loss(output, target)
        loss.backward()
        for parameter in block.parameters():  # what DistributedDataParallel does
            dist.all_reduce(parameter.grad)
            parameter.grad /= ranks

        with seqfuse.use_backend("torch"):
            expected = single(video, text)
        nn.functional.mse_loss(expected, target).backward()
        grads = [[p.grad for p in model.parameters()] for model in (block, single)]
        errors += [relative_error([output], [expected]), relative_error(*grads)]
        losses.append(loss.item())
        say(f"{step:4}  {losses[-1]:8.5f}  {errors[-2]:33.1e}  {errors[-1]:9.1e}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    say("\nTriton launches on rank 0, per step:")
    for stage, span in {**stages, "backward": slice(stages["cross"].stop, None)}.items():
        exchange = ranks > 1 and getattr(getattr(block, stage, None), "parallel", None)
        listed = ", ".join(f"{count} {name}" for name, count in Counter(launches[span]).items())
        say(f"  {stage:9} {listed}{'; heads exchanged in 2 chunks' if exchange else ''}")
    agree = all(error < TOLERANCE for error in errors)
    say(f"\n{'OK' if agree else 'FAILED'}: the largest error must be below {TOLERANCE}.")
    dist.barrier()  # gloo may abort at exit if its last collective is still being torn down
    dist.destroy_process_group()
    return 0 if agree and losses[-1] < losses[0] else 1


if __name__ == "__main__":
    from seqfuse.kernels.launch import recording

    with recording() as names:
        sys.exit(main(names))
