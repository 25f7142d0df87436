"""`bench overlap` compares two compute streams with one."""

import torch
import torch.distributed as dist

from bench.link import Link
from bench.overlap import command, rows, timing
from bench.overlap.layers import Shard
from bench.workloads import Workload
from seqfuse import use_backend
from tests.support.gpu_stand_in import GPU, simulated_gpu, without_gpu
from tests.support.ranks import on_ranks

LAYER = Workload("dense", 1, (2, 3, 4), None, 32, 4, False, None)


def streams_of(name):
    shard = Shard(LAYER, Link(dist.get_rank(), 2, torch.device("cpu"), None, None))
    shard.device, shard.contender = GPU, lambda name: shard.ours(name, chunks=2)
    with simulated_gpu() as gpu, use_backend("torch"):
        results = timing._step(shard, name, "forward+backward")()
    return len(gpu.used), results["the gradient of x"].tolist()


@without_gpu
def test_one_stream_does_the_work_of_two():
    one, two = (on_ranks(2, streams_of, name)[0] for name in ("one stream", "heads"))
    assert (one[0], two[0]) == (1, 2)
    assert one[1] == two[1]


def test_its_row():
    assert "streams" in command.ROWS
    contenders = {
        timing.COMPUTE: {"free": [1]},
        "heads": {"slow": [2]},
        "one stream": {"slow": [3]},
    }
    found = rows.of_race("dense", "forward", {"rate": None, "contenders": contenders})
    assert "dense, forward, speed of heads over one stream: 1.50x" in map(rows.describe, found)
