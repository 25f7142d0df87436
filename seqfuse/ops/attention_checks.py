"""Checks of attention's arguments that need only this rank. `call.py` has those that need all.

They run under Dynamo too, so a message is formatted only once its check has failed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse.comm.collectives import checked_sizes
from seqfuse.comm.group import SequenceParallel, rank_and_size, ulysses_degree
from seqfuse.core.checks import fit_int64, frozen, is_int, positive_int, same_device, shaped, tensor
from seqfuse.core.dtypes import INTEGERS
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.qk_norm import QKNorm
from seqfuse.layout.rope import Rope


def tokens(name: str, x: Tensor, width: int | None = None) -> None:
    """Raise unless `x` is `[B, *grid, C]`, with `width` channels if that is given."""
    tensor(name, x)
    if x.dim() < 3 or (x.shape[-1] == 0 if width is None else x.shape[-1] != width):
        raise ValueError(f"{name} must be [B, *grid, {width or 'C'}], got shape {tuple(x.shape)}")


def qkv(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    for name, value in (("q", q), ("k", k), ("v", v)):
        tensor(name, value, q)
        if value.dim() < 4 or value.shape[-1] == 0 or value.shape[-2] == 0:
            raise ValueError(
                f"{name} must be [B, *grid, heads, D] with heads and D at least 1, "
                f"got shape {tuple(value.shape)}"
            )
    if k.shape[0] != (1 if packed else q.shape[0]) or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"k must have the batch and head size of q {tuple(q.shape)}, got {tuple(k.shape)}"
        )
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"the {k.shape[-2]} heads of k must divide the {q.shape[-2]} heads of q")
    shaped("v", v, tuple(k.shape))


def same_grid(q: Tensor, k: Tensor, because: str) -> None:
    if tuple(q.shape[1:-2]) != tuple(k.shape[1:-2]):
        raise ValueError(
            f"with {because}, k must have the grid of q {tuple(q.shape[1:-2])}, "
            f"got {tuple(k.shape[1:-2])}"
        )


def two_streams(x: Tensor, context: Tensor) -> None:
    for name, value in (("x", x), ("context", context)):
        if value.dim() != 3:
            raise ValueError(f"{name} must be [B, tokens, C], got shape {tuple(value.shape)}")
    same_device("context", context, x)
    if context.shape[0] != x.shape[0]:
        raise ValueError(f"context must have the {x.shape[0]} samples of x, got {context.shape[0]}")


def head_counts(heads: int, key_heads: int | None) -> tuple[int, int]:
    """The heads of q and those of k and v, from `num_heads` and `num_kv_heads`."""
    positive_int("num_heads", heads)
    if key_heads is None:
        return heads, heads
    positive_int("num_kv_heads", key_heads)
    if heads % key_heads:
        raise ValueError(f"num_kv_heads must divide num_heads = {heads}, got {key_heads}")
    return heads, key_heads


def packed_rows(name: str, value: Tensor, heads: int, key_heads: int) -> int:
    """The head size that the rows of a packed weight or bias give."""
    rows, all_heads = value.shape[0] if value.dim() else 0, heads + 2 * key_heads
    if rows == 0 or rows % all_heads:
        raise ValueError(
            f"num_heads + 2·num_kv_heads = {all_heads} must divide the {rows} rows of {name}"
        )
    return rows // all_heads


def stream(
    name: str, prefix: str, operands: Sequence[Any], heads: int, key_heads: int | None
) -> HeadLayout:
    """Check the tokens called `name` and their layers, which lie as in `block_op.py`."""
    x, *qkv, out_weight, out_bias = operands
    tokens(name, x)
    heads, key_heads = head_counts(heads, key_heads)
    if len(qkv) == 2 or qkv[2] is None:
        layer(f"{prefix}qkv", "", qkv[0], qkv[1], x.shape[-1], x)
        head_dim = packed_rows(f"{prefix}qkv_weight", qkv[0], heads, key_heads)
    else:
        for index in range(3):
            layer(f"{prefix}qkv", f"[{index}]", qkv[2 * index], qkv[2 * index + 1], x.shape[-1], x)
        head_dim, rows = qkv[0].shape[0] // heads, [weight.shape[0] for weight in qkv[::2]]
        if rows != [heads * head_dim, key_heads * head_dim, key_heads * head_dim]:
            raise ValueError(
                f"{prefix}qkv_weight must have the rows of num_heads = {heads} heads for q, and of "
                f"num_kv_heads = {key_heads} as large ones for k and for v; got {rows} rows"
            )
    layer(f"{prefix}out", "", out_weight, out_bias, heads * head_dim, x)
    return HeadLayout(heads, key_heads, head_dim)


def layer(
    name: str, entry: str, weight: Tensor, bias: Tensor | None, inputs: int, like: Tensor
) -> None:
    tensor(f"{name}_weight{entry}", weight, like)
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != inputs:
        raise ValueError(
            f"{name}_weight{entry} must be [outputs, {inputs}], got shape {tuple(weight.shape)}"
        )
    if bias is not None:
        tensor(f"{name}_bias{entry}", bias, like)
        shaped(f"{name}_bias{entry}", bias, (weight.shape[0],))


def qk_norm(name: str, norm: QKNorm | None, like: Tensor, layout: HeadLayout) -> None:
    if norm is None:
        return
    if not isinstance(norm, QKNorm):
        raise TypeError(f"{name} must be a seqfuse.QKNorm or None, got {type(norm).__name__}")
    sides = ("q", norm.q_weight, norm.q_bias), ("k", norm.k_weight, norm.k_bias)
    for (side, weight, bias), heads in zip(sides, layout[:2], strict=True):
        norm_weight(f"{name}.{side}_weight", weight, like, heads, layout.head_dim)
        if weight is not None and bias is not None:
            tensor(f"{name}.{side}_bias", bias, like, same_dtype=False)
            shaped(f"{name}.{side}_bias", bias, tuple(weight.shape))


def norm_weight(name: str, weight: Tensor | None, like: Tensor, heads: int, head_dim: int) -> None:
    if weight is None:
        return
    tensor(name, weight, like, same_dtype=False)
    if weight.dim() != 1 or (weight.shape[0] != head_dim and weight.shape[0] != heads * head_dim):
        raise ValueError(
            f"{name} must have shape ({head_dim},) for each head, or ({heads * head_dim},) across "
            f"the {heads} heads; got {tuple(weight.shape)}"
        )


def window(size: Sequence[int] | None, shift: Sequence[int] | None, axes: int | None) -> None:
    """Check `window` and `shift`. `axes` is None while the grid is not known yet."""
    if size is None:
        if shift is not None:
            raise ValueError(f"shift {shift} needs a window")
        return
    for name, value in (("window", size), ("shift", size if shift is None else shift)):
        if not isinstance(value, (list, tuple)) or not all(is_int(entry) for entry in value):
            raise TypeError(f"{name} must be a tuple of ints, one per grid axis, got {value!r}")
        fit_int64(name, value)
        wanted = len(size) if axes is None else axes
        if len(value) != wanted or not value:
            raise ValueError(
                f"{name} must have {wanted or 1} entries, one per grid axis, got {value}"
            )
    if any(entry < 1 and entry != -1 for entry in size):
        raise ValueError(f"window entries must be positive, or -1 for a whole axis, got {size}")


def rope(value: Rope, like: Tensor, head_dim: int, shared_keys: bool) -> None:
    if not isinstance(value, Rope):
        raise TypeError(f"rope must be a seqfuse.Rope, got {type(value).__name__}")
    same_device("rope", value.cos, like)
    if value.cos.shape[-1] > head_dim:
        raise ValueError(f"rope turns {value.cos.shape[-1]} channels, but a head has {head_dim}")
    if shared_keys and value.cos.dim() > 1 and value.cos.shape[-2] != 1:
        raise ValueError("rope cannot have a table per head when k has fewer heads than q")


def bias(value: Tensor, like: Tensor) -> None:
    if isinstance(value, Tensor) and value.dtype == torch.bool:
        same_device("bias", value, like)
    else:
        tensor("bias", value, like, same_dtype=False)
    if value.dim() > 4:
        raise ValueError(f"bias must broadcast to [B, heads, Lq, Lk], got {tuple(value.shape)}")


def lengths(name: str, value: Tensor | Sequence[int], like: Tensor) -> Tensor:
    """One integer per sample of `like`, as a tensor. The op checks the values."""
    if isinstance(value, (list, tuple)) and all(is_int(entry) for entry in value):
        fit_int64(name, value)
        value = torch.tensor(value, dtype=torch.int64, device="cpu")
    if not isinstance(value, Tensor) or value.dtype not in INTEGERS:
        got = value.dtype if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"{name} must be a list of ints or an integer tensor, got {got}")
    shaped(name, value, (like.shape[0],))
    # One meta tensor would send the whole call to the op's fake, which computes nothing.
    if value.is_meta and not like.is_meta:
        raise ValueError(f"{name} is on the meta device, but the input is on {like.device}")
    return value.long()


def length_values(name: str, value: Tensor, keys: int, packed: bool) -> None:
    if value.device.type != "cpu" or torch.compiler.is_compiling():  # reading them would stall
        return
    values = value.tolist()
    if any(not 0 <= length <= keys for length in values):
        raise ValueError(f"{name} must lie between 0 and the {keys} keys, got {values}")
    if packed and sum(values) != keys:
        raise ValueError(f"{name} {values} must add up to the {keys} rows of the packed context")


def parallel_type(value: SequenceParallel | None) -> None:
    if value is not None and not isinstance(value, SequenceParallel):
        raise TypeError(
            f"parallel must be a seqfuse.SequenceParallel or None, got {type(value).__name__}"
        )


def replicated(value: Sequence[int], grid: Sequence[int]) -> tuple[int, int]:
    if not isinstance(value, (list, tuple)) or len(value) != 2 or not all(map(is_int, value)):
        raise TypeError(f"replicated must be two ints, (front, back), got {value!r}")
    front, back = frozen(value) or ()
    if front == 0 and back == 0:
        return 0, 0
    if len(grid) != 1:
        raise ValueError(f"replicated needs a 1-D grid of flat tokens, got {tuple(grid)}")
    if front < 0 or back < 0 or front + back > grid[0]:
        raise ValueError(
            f"replicated must be at least 0 and fit into the input's {grid[0]} tokens, got {value}"
        )
    return front, back


def sharding(
    parallel: SequenceParallel | None,
    shard_sizes: Sequence[int] | None,
    grid: Sequence[int],
    replicated: int = 0,
) -> str | None:
    """Check `parallel` and `shard_sizes`, and return the name of the group to exchange with.

    It is None for one device, and for a group of one.
    """
    parallel_type(parallel)
    if parallel is None:
        if shard_sizes is not None:
            raise ValueError("shard_sizes needs parallel=SequenceParallel(...)")
        return None
    rank, ranks = rank_and_size(parallel.group_name)
    ulysses_degree(parallel.strategy, ranks)
    if parallel.dim > len(grid):
        raise ValueError(
            f"parallel.dim must be a grid axis, from 1 to {len(grid)}, got {parallel.dim}"
        )
    if shard_sizes is not None:
        sizes = checked_sizes(shard_sizes, ranks, "shard_sizes")
        if sizes[rank] + replicated != grid[parallel.dim - 1]:
            raise ValueError(
                f"shard_sizes {sizes} give rank {rank} a length of {sizes[rank]}, but its input "
                f"has {grid[parallel.dim - 1]} along dim {parallel.dim}"
                + (f", of which {replicated} are replicated" if replicated else "")
            )
    return parallel.group_name if ranks > 1 else None
