"""Which ranks work on one batch."""

import torch.distributed as dist

from seqfuse.comm.group import existing_group
from seqfuse.core import checks


class DistriConfig:
    """Which ranks work together on one batch.

    With both options on, each half of the world is one `batch_group`; otherwise all of it is.

    Every rank must construct it, after `torch.distributed.init_process_group`.
    """

    def __init__(self, do_classifier_free_guidance: bool = True, split_batch: bool = True) -> None:
        checks.flag("do_classifier_free_guidance", do_classifier_free_guidance)
        checks.flag("split_batch", split_batch)
        existing_group(None)
        self.do_classifier_free_guidance = do_classifier_free_guidance
        self.split_batch = split_batch
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.n_device_per_batch = self.world_size
        self.batch_group: dist.ProcessGroup | None = None  # the world
        if do_classifier_free_guidance and split_batch and self.world_size > 1:
            if self.world_size % 2:
                raise ValueError(
                    f"split_batch needs a world size that is divisible by 2, got {self.world_size}"
                )
            self.n_device_per_batch = self.world_size // 2
            self.batch_group = dist.new_subgroups(self.n_device_per_batch)[0]

    def batch_idx(self, rank: int | None = None) -> int:
        """Which half of the batch a global rank works on; by default, this one."""
        return (self.rank if rank is None else rank) // self.n_device_per_batch

    def split_idx(self, rank: int | None = None) -> int:
        """A global rank's number within its `batch_group`; by default, this one's."""
        return (self.rank if rank is None else rank) % self.n_device_per_batch

    def __deepcopy__(self, memo: dict[int, object]) -> "DistriConfig":
        return self  # a process group cannot be copied
