"""Train a two-stage transformer under a zero-bubble schedule, and compare with plain training.

    torchrun --standalone --nproc-per-node 2 examples/zero_bubble.py

The schedule runs each microbatch's B (the input's gradient) as early as it can, and fills its
bubbles with W (the weights'). seqfuse's layers need no setting for that. With `--store`, the MLPs
put their W into `WeightGradStore` instead, and the schedule takes it from there.
"""

import argparse
import copy
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

import seqfuse
from seqfuse.compat.colossalai import LinearWithGradAccum, WeightGradStore

GRID, DIM, HEADS = (2, 6, 6), 64, 4
STAGES, MICROBATCHES, STEPS, TOLERANCE = 2, 4, 4, 1e-4


class Block(nn.Module):
    """Windowed attention and an MLP on `[B, T, H, W, C]`."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(DIM)
        self.attention = seqfuse.nn.SelfAttention(DIM, HEADS, window=(-1, 4, 4), qk_norm=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


def stored_weight_pass() -> Callable[[], None]:
    """The stage calls this after each B, and calls the result as that microbatch's W."""
    WeightGradStore.flush()
    return WeightGradStore.pop


def main(store: bool) -> int:
    on_gpus = torch.cuda.device_count() >= STAGES
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or exchanges queue behind compute
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank = dist.get_rank()
    if dist.get_world_size() != STAGES:
        sys.exit(f"start {STAGES} ranks, one for each stage")

    torch.manual_seed(0)
    plain = nn.Sequential(*(Block() for _ in range(STAGES))).to(device)
    x, target = torch.randn(2, 2 * MICROBATCHES, *GRID, DIM, device=device)
    block = copy.deepcopy(plain[rank])
    if store:
        for index in (1, 3):
            block.mlp[index] = LinearWithGradAccum.from_native_module(
                block.mlp[index], use_zbv=True
            )
    stage = PipelineStage(
        block, rank, STAGES, device, dw_builder=stored_weight_pass if store else None
    )
    schedule = ScheduleInterleavedZeroBubble([stage], MICROBATCHES, nn.functional.mse_loss)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (block, plain)]

    errors, history = [], []
    for step in range(STEPS):
        losses: list[torch.Tensor] = []
        if rank == 0:
            schedule.step(x)
        else:
            schedule.step(target=target, losses=losses)
        loss = nn.functional.mse_loss(plain(x), target)
        loss.backward()
        pairs = zip(block.parameters(), plain[rank].parameters(), strict=True)
        error = torch.stack([(a.grad - b.grad).norm() / b.grad.norm() for a, b in pairs]).max()
        dist.all_reduce(error, dist.ReduceOp.MAX)
        errors.append(error.item())
        history.append(loss.item())
        if losses:
            print(
                f"step {step}: loss {torch.stack(losses).mean():.5f} (plain {loss:.5f}), "
                f"largest relative error of a gradient {error:.1e}"
            )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    agree = all(error < TOLERANCE for error in errors) and history[-1] < history[0]
    if rank == STAGES - 1:
        print(f"{'OK' if agree else 'FAILED'}: the loss must fall, with errors below {TOLERANCE}.")
    dist.barrier()  # gloo may abort at exit if its last collective is still being torn down
    dist.destroy_process_group()
    return 0 if agree else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", action="store_true", help="defer W through WeightGradStore")
    sys.exit(main(parser.parse_args().store))
