"""Roll out a small causal video model chunk by chunk, with a `KVCache` for each layer.

    python examples/causal_rollout.py
    torchrun --standalone --nproc-per-node 2 examples/causal_rollout.py

Under torchrun each frame's rows are sharded, and each rank caches its own heads. The weights are
random. At the end one pass with `ChunkCausal`, as in training, must give the same numbers.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import seqfuse

FRAMES, HEIGHT, WIDTH, DIM, HEADS = 12, 6, 8, 96, 4
CHUNK, WINDOW, SINK = 2, 7, 1  # frames
STEPS, TOLERANCE = 4, 1e-4


class Block(nn.Module):
    def __init__(self, parallel):
        super().__init__()
        self.norm = nn.LayerNorm(DIM)
        self.attention = seqfuse.nn.SelfAttention(DIM, HEADS, qk_norm=True, parallel=parallel)
        self.mlp = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM)
        )

    def forward(self, x, **options):
        x = x + self.attention(self.norm(x), **options)
        return x + self.mlp(x)


def predict(blocks, x, caches, **options):
    for block, cache in zip(blocks, caches, strict=True):
        x = block(x, cache=cache, **options)
    return x


@torch.no_grad()
def main():
    sharded = "RANK" in os.environ
    if sharded:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    blocks = [Block(seqfuse.SequenceParallel(dim=2) if sharded else None) for _ in range(2)]
    caches = [seqfuse.KVCache(WINDOW, SINK) for _ in blocks]
    rope = seqfuse.Rope.axial((FRAMES, HEIGHT, WIDTH), dims=(8, 8, 8))

    video, predictions = [], []
    for first in range(0, FRAMES, CHUNK):
        own = seqfuse.Rope(rope.cos[first : first + CHUNK], rope.sin[first : first + CHUNK])
        x = torch.randn(1, CHUNK, HEIGHT, WIDTH, DIM)
        x = seqfuse.split(x, 2) if sharded else x
        for _ in range(STEPS):  # denoising repeats the chunk, and keeps nothing
            x = x - predict(blocks, x, caches, rope=own) / STEPS
        predictions.append(predict(blocks, x, caches, rope=own))  # the clean chunk's k and v
        for cache in caches:
            cache.commit()
        video.append(x)

    pattern = seqfuse.ChunkCausal(CHUNK, WINDOW, SINK)
    at_once = predict(blocks, torch.cat(video, 1), [None] * len(blocks), rope=rope, pattern=pattern)
    error = (torch.cat(predictions, 1) - at_once).abs().max().item()
    print(
        f"{caches[0].frames} frames, {caches[0].nbytes // 1024} KiB cached per layer, "
        f"{error:.1e} from ChunkCausal ({'OK' if error < TOLERANCE else 'FAILED'})\n",
        end="",  # one write, so that the ranks' lines do not mix
    )
    if sharded:
        dist.barrier()  # gloo may abort at exit if its last collective is still being torn down
        dist.destroy_process_group()
    return 0 if error < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
