"""What the tests of `bench overlap` share."""

import torch
import torch.distributed as dist

from bench.link import Link
from bench.workloads import Workload

SMALL = ["--grid", "2", "8", "16", "--width", "128", "--heads", "4", "--repeats", "1", "--emulate"]
LAYER = Workload("dense", 1, (2, 3, 4), None, 16, 4, False, None)


def real_link():
    """Without a loopback, as on NCCL."""
    return Link(dist.get_rank(), dist.get_world_size(), torch.device("cpu"), None, None)
