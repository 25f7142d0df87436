"""On the ranks: the bytes that a strategy sends, and the FLOPs that each rank's backend gets."""

import functools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import seqfuse
from bench.link import Link
from bench.overlap.layers import Shard
from bench.overlap.transports import from_every_rank, watched
from bench.record import Json
from bench.workloads import Workload
from seqfuse.layout.spec import Spec
from seqfuse.ops.backends.base import Attended, Backend
from seqfuse.ops.backends.pytorch.backend import TorchBackend
from seqfuse.ops.projections import QKV

# A workload, the sharded axis, the strategy and the pass.
Job = tuple[Workload, int, str, str]


def count(link: Link, jobs: Sequence[Job]) -> list[Json]:
    """For each job its `bytes`, the `formula_bytes` of `heads`, and each rank's forward `flops`."""
    return [_count(link, *job) for job in jobs]


def _count(link: Link, workload: Workload, dim: int, strategy: str, which: str) -> Json:
    shard, flops = Shard(workload, link, dim), []
    project, attend = Backend.project, Backend.attend

    def projecting(*arguments: Any, **options: Any) -> None:
        _, x, layer = arguments[:3]
        flops.append(2 * x.numel() * len(layer.weight))
        project(*arguments, **options)

    def attending(backend: Backend, inputs: QKV, result: Attended, spec: Spec) -> None:
        if inputs[0].numel() and inputs[1].numel():
            samples, _, heads, head_dim = inputs[0].shape
            runs = zip(spec.groups.runs, spec.key_groups.runs, strict=True)
            pairs = sum(queries.count * queries.size * keys.size for queries, keys in runs)
            flops.append(4 * samples * heads * head_dim * pairs)
        attend(backend, inputs, result, spec)

    with (
        seqfuse.use_backend("torch"),  # which merges no stages
        mock.patch.multiple(Backend, project=projecting, attend=attending),
        mock.patch.object(TorchBackend, "attended", Backend.attended),  # so that it calls `attend`
    ):
        sent = watched(functools.partial(shard.run, shard.ours(strategy), which), link)[1]
    found: Json = {"bytes": sent, "formula_bytes": shard.formula_bytes(which)}
    return found | ({"flops": from_every_rank(sum(flops))} if which == "forward" else {})
