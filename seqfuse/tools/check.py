"""Compares every usable backend with the float64 reference, on this machine and over all ranks."""

import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import seqfuse
from seqfuse.comm.collectives import reduce_backward
from seqfuse.comm.group import WORLD
from seqfuse.ops.backends import selection
from seqfuse.tools import reference
from seqfuse.tools.accuracy import evaluate, worst_error

HEAD_DIM = 72


@dataclass(frozen=True)
class Case:
    """A layer with QK norm and RoPE, forward and backward."""

    name: str
    grid: tuple[int, ...]
    window: tuple[int, ...] | None = None
    shift: tuple[int, ...] | None = None
    causal: bool = False
    strategy: str = "heads"  # on several ranks


def cases(on_gpu: bool) -> list[Case]:
    return [
        Case("temporal", (16, 5, 9) if on_gpu else (6, 3, 2), (-1, 1, 1)),
        Case(
            "shifted windows",
            (5, 13, 20) if on_gpu else (3, 7, 8),
            (-1, 8, 8),
            (0, 1, 1),
            strategy="windows",
        ),
        Case("dense, causal", (2100,) if on_gpu else (131,), causal=True, strategy="ring"),
    ]


def run(dtype: torch.dtype) -> bool:
    """Print the table and the versions; returns whether every row passed, on every rank."""
    device = _join_ranks()
    say = print if not dist.is_initialized() or dist.get_rank() == 0 else lambda *_, **__: None
    say("\n".join(_versions(device, dtype)), end="\n\n")
    say(f"{'backend':8}{'layer':17}{'worst tensor':27}{'error':>9}{'limit':>9}  result")
    passed = True
    for backend in selection.NAMES:
        like = torch.empty(0, dtype=dtype, device=device)
        refusal = selection.unsupported_reason(backend, like, HEAD_DIM)
        reason = next(filter(None, _from_all(refusal and str(refusal))), None)
        if reason:
            say(f"{backend:8}not usable: {reason}")
            continue
        for case in cases(device.type == "cuda"):
            share, row = max(_from_all(_compare(case, backend, dtype, device)))
            say(f"{backend:8}{case.name:17}{row}  {'ok' if share <= 1 else 'FAILED'}", flush=True)
            passed &= share <= 1
    if dist.is_initialized() and dist.get_world_size() > 1:
        strategies = ", ".join(f"{case.strategy} for {case.name!r}" for case in cases(False))
        say(f"\nStrategies: {strategies}", end="")
    say("\nThe limit is twice plain PyTorch's error against float64, plus a rounding floor.")
    if dist.is_initialized():
        dist.barrier()  # gloo may abort at exit if its last collective is still being torn down
        dist.destroy_process_group()
    return passed


def _compare(
    case: Case, backend: str, dtype: torch.dtype, device: torch.device
) -> tuple[float, str]:
    """The worst error as a share of its limit, and its columns of the table."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    heads = 16 if device.type == "cuda" else ranks + 1
    generator, width = torch.Generator().manual_seed(0), heads * HEAD_DIM

    def random(*shape: int, size: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * size).to(device, dtype)

    outer = width if device.type == "cuda" else 64
    tensors = {
        "x": random(1, *case.grid, outer),
        "qkv_weight": random(3 * width, outer, size=outer**-0.5),
        "qkv_bias": random(3 * width, size=0.1),
        "out_weight": random(outer, width, size=width**-0.5),
        "out_bias": random(outer),
        "q_norm_weight": 1 + random(HEAD_DIM, size=0.1),
        "k_norm_weight": 1 + random(HEAD_DIM, size=0.1),
    }
    rope = seqfuse.Rope.axial(
        case.grid, [HEAD_DIM // len(case.grid)] * len(case.grid), device=device
    )
    options: dict[str, Any] = {"window": case.window, "shift": case.shift, "causal": case.causal}
    options |= {"num_heads": heads, "rope": rope}
    formula = partial(reference.attention_block, **options)
    ours: Callable[..., Any] = partial(seqfuse.attention_block, **options)
    if ranks > 1:
        ours = partial(_sharded, strategy=case.strategy, **options)
    try:
        with seqfuse.use_backend(backend):
            got = evaluate(ours, tensors)
    except Exception as error:
        if ranks > 1:  # the other ranks may be waiting in a collective
            raise
        return float("inf"), f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    worst = worst_error(
        got, evaluate(formula, tensors), evaluate(formula, tensors, torch.float64), dtype
    )
    return worst.share, f"{worst.name:27}{worst.ours:9.1e}{worst.limit:9.1e}"


def _sharded(x: Tensor, strategy: str, **arguments: Any) -> Tensor:
    """The layer on shards of the first grid axis, with the weights' gradients averaged."""
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            (averaged,) = reduce_backward([value.float()], WORLD, 1 / dist.get_world_size())
            arguments[name] = averaged.to(value.dtype)
    parallel = seqfuse.SequenceParallel(strategy=strategy, chunks=2)
    return seqfuse.gather(
        seqfuse.attention_block(seqfuse.split(x, 1), **arguments, parallel=parallel), 1
    )


def _join_ranks() -> torch.device:
    """Join torchrun's ranks: over NCCL if each has a GPU of its own, and otherwise over gloo."""
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or exchanges queue behind compute
        dist.init_process_group(
            "nccl" if gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "gloo"
        )
    return device


def _from_all(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _versions(device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    python = f"Python {platform.python_version()}"
    yield f"seqfuse {seqfuse.__version__}, {python}, {platform.platform()}"
    yield ", ".join(
        f"{name} {_version(name)}" for name in ("torch", "triton", "flash-attn", "numpy")
    )
    if device.type == "cuda":
        capability = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        cudnn = torch.backends.cudnn.version()
        name = torch.cuda.get_device_name(device)
        yield f"{name} ({capability}), CUDA {torch.version.cuda}, cuDNN {cudnn}"
    else:
        yield "No GPU: Triton kernels are interpreted on the CPU"
    ranks = (
        f"{dist.get_world_size()} ranks over {dist.get_backend()}"
        if dist.is_initialized()
        else "one rank"
    )
    yield f"{dtype}, {ranks}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
