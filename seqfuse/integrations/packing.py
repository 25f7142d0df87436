"""Tensors of any dtype as one run of bytes: its fingerprint, and the first rank's copy of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqfuse.comm.collectives import all_gather, all_to_all_rows
from seqfuse.comm.group import rank_and_size
from seqfuse.layout.shards import chunk_sizes

ALIGNMENT = 16  # the bytes of the widest dtype
WORDS_AT_ONCE = 2**22  # words that are hashed at once, which bounds the temporaries
STEP, MULTIPLIER = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd, so products lose no bit


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """The bytes of all `tensors`, one after another.

    They lie on the tensors' accelerator, if any has one, since the group may take no CPU tensors.
    """
    device = next((t.device for t in tensors if not t.is_cpu), tensors[0].device)
    packed = torch.zeros(sum(map(_padded_bytes, tensors)), dtype=torch.uint8, device=device)
    for place, tensor in zip(unpack(packed, tensors), tensors, strict=True):
        place.copy_(tensor.to(device, non_blocking=True))
    return packed


def unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `packed`, with the shapes and dtypes of `like`."""
    pieces = packed.split([_padded_bytes(t) for t in like])
    return [p.view(t.dtype)[: t.numel()].view(t.shape) for p, t in zip(pieces, like, strict=True)]


def fingerprint(packed: Tensor) -> int:
    """64 bits that depend on every byte and on its place. Only they are read from the device.

    Each word is hashed with its index, and the hashes are added. Integers wrap around, so the sum
    is the same in any order and on any device.
    """
    total = packed.new_zeros((), dtype=torch.int64)
    for number, words in enumerate(packed.view(torch.int64).split(WORDS_AT_ONCE)):
        start = number * WORDS_AT_ONCE
        hashes = torch.arange(start, start + len(words), device=packed.device).mul_(STEP)
        hashes += words
        for _ in range(3):
            hashes.mul_(MULTIPLIER)
            hashes ^= (hashes >> 32).bitwise_and_(2**32 - 1)
        total += hashes.sum()
    return int(total)


def from_first_rank(packed: Tensor, group: str) -> Tensor:
    """The first rank's bytes, on every rank.

    They are scattered and then gathered, so that the first rank sends no byte P times.
    """
    rank, ranks = rank_and_size(group)
    sizes, nothing = chunk_sizes(len(packed), ranks), [0] * ranks
    sent, counts = (packed, sizes) if rank == 0 else (packed[:0], nothing)
    piece = all_to_all_rows(sent, counts, [sizes[rank], *nothing[1:]], group, False)
    return all_gather(piece, 0, sizes, group)


def _padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
