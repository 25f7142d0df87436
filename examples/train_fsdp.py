"""Train a small video denoiser under FSDP2, on a mesh of data ranks by sequence ranks.

    torchrun --standalone --nproc-per-node 4 examples/train_fsdp.py --sequence 2 --checkpoint run

Any mesh gives the same losses, and any mesh can go on from the checkpoint. With GPUs it uses NCCL.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqfuse

# The sequence ranks share out H, which need not divide, nor line up with the windows.
BATCH, GRID, CHANNELS, SHARDED = 4, (3, 7, 6), 4, 2
DIM, HEADS, HEAD_PARTS = 48, 3, (4, 6, 6)


class Block(nn.Module):
    def __init__(self, window: tuple[int, ...] | None, parallel: seqfuse.SequenceParallel | None):
        super().__init__()
        self.norm = nn.LayerNorm(DIM)
        self.attention = seqfuse.nn.SelfAttention(
            DIM, HEADS, window=window, qk_norm=True, parallel=parallel
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, 2 * DIM), nn.GELU(), nn.Linear(2 * DIM, DIM)
        )

    def forward(self, x: Tensor, rope: seqfuse.Rope, sizes: list[int] | None) -> Tensor:
        x = x + self.attention(self.norm(x), rope=rope, shard_sizes=sizes)
        return x + self.mlp(x)


class Denoiser(nn.Module):
    """Takes and returns whole videos, `[B, T, H, W, channels]`. Only the blocks see shards."""

    def __init__(self, sequence: DeviceMesh | None = None, strategy: str = "auto") -> None:
        super().__init__()
        self.sequence = sequence
        parallel = None
        if sequence is not None:
            parallel = seqfuse.SequenceParallel(sequence, SHARDED, strategy)
        self.embed = nn.Linear(CHANNELS, DIM)
        self.blocks = nn.ModuleList(Block(window, parallel) for window in ((-1, 3, 3), None))
        self.head = nn.Linear(DIM, CHANNELS)

    def forward(self, video: Tensor) -> Tensor:
        x, sizes = self.embed(video), None
        rope = seqfuse.Rope.axial(video.shape[1:-1], HEAD_PARTS, device=video.device)
        if self.sequence is not None:
            ranks = self.sequence.size()
            sizes = [(x.shape[SHARDED] + rank) // ranks for rank in range(ranks)]
            x = seqfuse.split(x, SHARDED, self.sequence, sizes)
        for block in self.blocks:
            x = block(x, rope, sizes)
        if self.sequence is not None:
            x = seqfuse.gather(x, SHARDED, self.sequence, sizes)
        return self.head(x)


def batch(step: int) -> tuple[Tensor, Tensor]:
    """The noisy videos of one step over all data ranks, and the clean ones."""
    generator = torch.Generator().manual_seed(step)
    clean = torch.randn(BATCH, 1, 1, 1, CHANNELS, generator=generator).expand(-1, *GRID, -1)
    return clean + torch.randn(clean.shape, generator=generator), clean


def train(mesh: DeviceMesh, steps: int, checkpoint: Path | None) -> Iterator[tuple[int, float]]:
    """Yields the number and loss of each of `steps` more steps, then saves."""
    torch.manual_seed(0)  # every rank starts from the same weights
    model = Denoiser(mesh["sequence"]).to(mesh.device_type)
    # Parameters are sharded over all ranks. The mean that FSDP2 takes is the right gradient.
    everyone = init_device_mesh(mesh.device_type, (mesh.size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=everyone)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    first = 0
    if checkpoint and (checkpoint / ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    data = mesh["data"]
    for step in range(first, first + steps):
        # Samples go by the data rank alone: the ranks of a sequence group hold the same ones.
        noisy, clean = (
            videos.chunk(data.size())[data.get_local_rank()].to(mesh.device_type)
            for videos in batch(step)
        )
        loss = nn.functional.mse_loss(model(noisy), clean)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach(), group=data.get_group())
        yield step, total.item() / data.size()
    if checkpoint:
        dcp.save(state(first + steps), checkpoint_id=checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sequence", type=int, help="ranks that share a video (default: all)")
    parser.add_argument("--steps", type=int, default=20, help="default: 20")
    parser.add_argument("--checkpoint", type=Path, help="a folder to go on from, and to save to")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    sequence = ranks if args.sequence is None else args.sequence
    if sequence < 1 or ranks % sequence or BATCH % (ranks // sequence):
        parser.error(f"--sequence must cut {ranks} ranks into groups whose number divides {BATCH}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or exchanges queue behind compute
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    # The last axis joins neighbouring ranks, so attention's exchanges stay within a machine.
    shape = ranks // sequence, sequence
    mesh = init_device_mesh(device, shape, mesh_dim_names=("data", "sequence"))
    for step, loss in train(mesh, args.steps, args.checkpoint):
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {loss:.5f}", flush=True)
    dist.barrier()  # gloo may abort at exit if its last collective is still being torn down
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
