"""One rank's share of a layer, under each of our strategies and under DeepSpeed-Ulysses."""

import copy
import importlib
import logging
import os

import torch
import torch.distributed as dist
from torch import Tensor

import seqfuse
from bench.contenders import Unavailable
from bench.link import Link
from bench.problem import Layer, Problem
from bench.workloads import Workload
from seqfuse.layout.shards import chunk_sizes


def dtype_on(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


class Shard(Problem):
    """A problem whose `x` and `dy` are this rank's part of axis `dim`."""

    def __init__(self, workload: Workload, link: Link, dim: int = 1) -> None:
        super().__init__(workload, link.device, dtype_on(link.device))
        self.dim, self.sizes = dim, chunk_sizes(workload.shape[dim], link.ranks)
        self.x, self.dy = (seqfuse.split(t.detach(), dim) for t in (self.x, self.dy))
        self.leaves["x"] = self.x.requires_grad_()

    def ours(self, strategy: str, chunks: int | None = None) -> Layer:
        layer = copy.copy(self.layer)  # with the same parameters
        layer.parallel = seqfuse.SequenceParallel(None, self.dim, strategy, chunks)
        return lambda x: layer(x, rope=self.rope, shard_sizes=self.sizes)

    def formula_bytes(self, which: str) -> int:
        """What `heads` sends in a pass, over all ranks: 4·L·C·(P-1)/P elements from each.

        Text adds its results, which go to every rank.
        """
        ranks, passes = len(self.sizes), 1 if which == "forward" else 2
        workload = self.workload
        rows = 4 * workload.tokens + ranks * workload.batch * workload.text
        elements = rows * workload.width * (ranks - 1) // ranks
        return passes * elements * self.dtype.itemsize

    def contender(self, name: str) -> Layer:
        """`name` is a strategy, "chunks=1", "compiled" or "deepspeed"."""
        if name == "deepspeed":
            return self._deepspeed()
        if name == "compiled":  # a pool of compiling processes would start up during the timing
            layer = self.ours("heads")
            return torch.compile(layer, fullgraph=True, options={"compile_threads": 1})
        return self.ours("heads", 1) if name == "chunks=1" else self.ours(name)

    def _deepspeed(self) -> Layer:
        """Between the same projections, with our attention inside. It needs equal shards of T."""
        workload, layer = self.workload, self.layer

        def inside(*qkv: Tensor) -> Tensor:
            q, k, v = (t.unflatten(1, workload.grid) for t in qkv)
            out = seqfuse.attention(q, k, v, window=workload.window)
            assert isinstance(out, Tensor)
            return out.flatten(1, -3)

        ulysses = _distributed_attention(self.device)(inside, dist.group.WORLD, 2, 1)

        def whole(x: Tensor) -> Tensor:
            q, k, v = layer.qkv(x.flatten(1, -2)).unflatten(2, (3, workload.heads, -1)).unbind(2)
            return layer.proj(ulysses(q, k, v, 0).flatten(2)).view(x.shape)

        return whole


def _distributed_attention(device: torch.device) -> type:
    os.environ["DS_ACCELERATOR"] = device.type
    logging.disable(logging.WARNING)  # it logs its set-up on every rank
    try:
        deepspeed = importlib.import_module("deepspeed")
        # Left alone it compiles a shared-memory all-reduce, which attention does not use.
        vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
        return importlib.import_module("deepspeed.sequence.layer").DistributedAttention
    except ImportError as error:
        raise Unavailable(f"DeepSpeed is optional, and does not import: {error}") from error
    finally:
        logging.disable(logging.NOTSET)
