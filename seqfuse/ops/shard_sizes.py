"""Inside an op: compare the call with the other ranks', and learn the sizes of their shards."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.comm.agreement import exchange_sizes, shape_around
from seqfuse.ops.kv_cache import cache_behind
from seqfuse.ops.options import TABLE, Options

SHARDED = ("x", "q", "k", "v")


class Sizes(NamedTuple):
    """What the exchange tells of each rank."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    joins: tuple[int, ...] = ()  # whether it can run backward


def exchanged_sizes(
    group: str,
    operands: Mapping[str, Tensor | None],
    grids: Sequence[Sequence[int]],
    options: Options,
) -> Sizes:
    """Raises on every rank unless all made the same call. `grids` are this rank's, of q and k."""
    digest: dict[str, object] = {}
    tensors = dict(operands)
    for (name, option), value in zip(TABLE.items(), options, strict=True):
        label = option.label or name
        if option.compared and option.schema == "Tensor?":
            tensors[label] = value  # type: ignore[assignment]
        elif option.compared:
            shown = list(value) if isinstance(value, (list, tuple)) else value
            digest[label] = (digest[label], shown) if label in digest else shown
    for name, tensor in tensors.items():
        dim = options.dim if name in SHARDED else -1
        digest[f"the shape of {name}"] = None if tensor is None else shape_around(tensor.shape, dim)
        digest[f"the dtype of {name}"] = None if tensor is None else tensor.dtype
    if options.key_lengths is not None and options.key_lengths.device.type == "cpu":
        digest["key_lengths"] = options.key_lengths.tolist()
    for name, values in (("values", options.indices), ("counts", options.counts)):
        if values is not None and values.is_cpu:
            digest[f"the pattern's {name}"] = zlib.crc32(values.numpy().tobytes())
    if options.cache is not None:
        digest["the frames in the cache"] = cache_behind(options.cache).frames
    own = [grid[options.dim - 1] - sum(options.replicated) for grid in grids]
    return Sizes(*exchange_sizes(group, (*own, int(options.save)), digest))


def sizes_as_tensor(sizes: Sizes) -> Tensor:
    """`sizes` as an op's result for its backward, on the CPU so that reading them needs no sync.

    Exported programs fix the shape at `[2, ranks]`, so a rank that will not join backward is
    marked by inverting the bits of its first size.
    """
    marked = [n if joins else ~n for n, joins in zip(sizes.queries, sizes.joins, strict=True)]
    return torch.tensor([marked, sizes.keys], dtype=torch.int64, device="cpu")


def sizes_from_tensor(sizes: Tensor | None) -> Sizes | None:
    """The reverse of `sizes_as_tensor`. An empty tensor says that no sizes were exchanged."""
    if sizes is None or sizes.numel() == 0:
        return None
    marked, keys = sizes.tolist()
    return Sizes(tuple(max(n, ~n) for n in marked), tuple(keys), tuple(n >= 0 for n in marked))
