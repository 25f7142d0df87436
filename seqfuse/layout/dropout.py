"""The dropout mask: a hash of the seed and the global sample, head, query and key.

No state is kept, so backward replays the mask, and shards and chunks never repeat one. A query is
numbered by its entry in the row table, and a key by its place within the group. All arithmetic is
in 32 bits and wraps around.
"""

import torch
from torch import Tensor

# Chris Wellons's "lowbias32" integer hash (hash-prospector, public domain).
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
SHIFTS = (16, 15, 16)
RANDOM_BITS = 24


def new_seed(device: torch.device) -> Tensor:
    """Two words from torch's generator for `device`."""
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device)


def threshold(p: float) -> int:
    """The least value of an element's `RANDOM_BITS` bits at which it is kept."""
    return round(p * 2**RANDOM_BITS)


def keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def keep_mask(
    seed: Tensor, p: float, sample: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    """True where a weight is kept. The four int32 indices broadcast against each other."""
    # Two words per row: with one, some rows among a million would share their whole mask.
    factor, offset = (_mix(_mix(_mix(word + sample) + head) + query) for word in seed)
    bits = _mix(_mix(key + 1) * (factor | 1) + offset)
    return _shifted(bits, 32 - RANDOM_BITS) >= threshold(p)


def _mix(x: Tensor) -> Tensor:
    for shift, multiplier in zip(SHIFTS, MULTIPLIERS, strict=False):
        signed = multiplier - (multiplier >> 31 << 32)
        x = _shifted(x, shift).bitwise_xor_(x).mul_(signed)
    return _shifted(x, SHIFTS[-1]).bitwise_xor_(x)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A logical right shift, which torch lacks for int32."""
    return (x >> bits).bitwise_and_((1 << 32 - bits) - 1)
