"""Train a block with Video Sparse Attention's two stages (Zhang et al., arXiv:2505.13389).

    python examples/video_sparse_attention.py

The coarse stage attends densely among the tiles' means, and a learned gate adds its result to every
token of the tile. The fine stage attends within the pairs of tiles that the coarse one scores
highest, which is `TopBlocks`. The block learns to imitate dense attention with the same weights.
"""

import sys

import einops
import torch
from torch import nn

import seqfuse

GRID, TILE, DIM, HEADS = (8, 8, 16), (4, 4, 4), 64, 2
KEEP, STEPS = 0.25, 40
SIZES = dict(zip("abc", TILE, strict=True))
TOKENS, TILES = "n (t a) (h b) (w c) ...", "n t h w ..."


class SparseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.gate, self.proj = (nn.Linear(DIM, n * DIM) for n in (3, 1, 1))
        nn.init.zeros_(self.gate.weight)  # so a dense checkpoint starts with the fine stage alone
        nn.init.zeros_(self.gate.bias)

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(-3)

    def forward(self, x):
        qkv = self.heads(x)
        fine = seqfuse.attention(*qkv, pattern=seqfuse.TopBlocks(TILE, KEEP))
        means = (einops.reduce(t, f"{TOKENS} -> {TILES}", "mean", **SIZES) for t in qkv)
        coarse = einops.repeat(seqfuse.attention(*means), f"{TILES} -> {TOKENS}", **SIZES)
        return self.proj(fine.flatten(-2) + self.gate(x) * coarse.flatten(-2))

    def dense(self, x):
        return self.proj(seqfuse.attention(*self.heads(x)).flatten(-2))


def random_video(device):
    """Tokens that resemble the others of their tile, as a video's do."""
    tiles = torch.randn(1, *(n // size for n, size in zip(GRID, TILE, strict=True)), DIM)
    smooth = einops.repeat(tiles, f"{TILES} -> {TOKENS}", **SIZES)
    return (2 * smooth + torch.randn_like(smooth)).to(device)


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block, teacher = SparseBlock().to(device), SparseBlock().to(device).requires_grad_(False)
    teacher.load_state_dict(block.state_dict())
    optimizer, held_out = torch.optim.AdamW(block.parameters(), 1e-3), random_video(device)

    def loss(x):
        return nn.functional.mse_loss(block(x), teacher.dense(x))

    before = loss(held_out).item()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(random_video(device)).backward()
        optimizer.step()
    after = loss(held_out).item()
    print(f"Held-out loss {before:.4f} -> {after:.4f} ({'OK' if after < before else 'FAILED'})")
    return 0 if after < before else 1


if __name__ == "__main__":
    sys.exit(main())
