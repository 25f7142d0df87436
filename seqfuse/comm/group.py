"""Process groups by name, since a name is what a `torch.library` op can take."""

import re
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from seqfuse.core.torch_internals import constant_when_compiled, registered_group

Group = dist.ProcessGroup | DeviceMesh | None
WORLD = ""
STRATEGIES = ("auto", "heads", "ulysses", "windows", "ring", "halo")
HYBRID = re.compile(r"heads([1-9][0-9]*)xring([1-9][0-9]*)")


def process_group(group: Group) -> dist.ProcessGroup | None:
    """The process group that a `group` argument stands for; None is the world."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be a 1-D DeviceMesh, got {group.ndim} axes: pass one, as in mesh['sp']"
            )
        return group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "group must be a process group that this rank belongs to, a 1-D DeviceMesh or None, "
            f"got {type(group).__name__}"
        )
    return group


def name_of(group: Group) -> str:
    resolved = process_group(group)
    return WORLD if resolved is None else resolved.group_name


def existing_group(group: Group) -> str:
    """The name of `group`, which unlike the group itself can be copied and pickled."""
    if not dist.is_initialized():
        raise ValueError(
            "there is no process group to shard over: call torch.distributed.init_process_group "
            "(under torchrun) first"
        )
    return name_of(group)


def by_name(name: str) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ValueError(
            "there is no process group: call torch.distributed.init_process_group (under "
            "torchrun) first, or leave `parallel` as None to run on one device"
        )
    world: Any = dist.group.WORLD
    return world if name == WORLD else registered_group(name)


@constant_when_compiled
def rank_and_size(name: str) -> tuple[int, int]:
    """This rank's number within the group, and the number of ranks."""
    group = by_name(name)
    return group.rank(), group.size()


@constant_when_compiled
def same_ranks(first: str, second: str) -> bool:
    """Whether the groups of these names have the same ranks, in the same order."""
    ranks = dist.get_process_group_ranks
    return first == second or ranks(by_name(first)) == ranks(by_name(second))


def ulysses_degree(strategy: str, ranks: int) -> int:
    """How many ranks share out the heads under `"heads"`, `"ring"` or a hybrid."""
    if strategy not in STRATEGIES:
        ulysses, ring = (int(count) for count in strategy.removeprefix("heads").split("xring"))
        if ulysses * ring != ranks:
            raise ValueError(
                f"strategy {strategy!r} needs {ulysses * ring} ranks, but the group has {ranks}"
            )
        return ulysses
    return 1 if strategy == "ring" else ranks


@dataclass(frozen=True, eq=False)
class SequenceParallel:
    """Says that a layer's input is one shard of the sequence, and how to attend across shards.

    This is also known as context parallelism.

    Args:
        group: a process group, a 1-D DeviceMesh, or None for the world.
        dim: the sharded axis of the input; the first grid axis is 1.
        strategy: `"heads"`, also called `"ulysses"`, trades sequence shards for head shards in an
            all-to-all, and back. `"windows"` gives each window to one rank, and moves only the
            tokens that it lacks. `"ring"` sends k and v round the ranks. `"heads4xring2"` is
            `heads` within groups of 4 ranks, and a ring of 2 such groups. `"halo"` sends a rank
            only the keys that a sliding pattern lets it see. `"auto"` goes by a cost model.
        chunks: the most pieces that the exchange is pipelined in; a piece has at least one head
            or window per rank. None chooses, and 1 turns overlap off.

    Example:
        >>> SequenceParallel(dim=2, chunks=4)
        SequenceParallel(group=None, dim=2, strategy='auto', chunks=4)
    """

    group: Group = None
    dim: int = 1
    strategy: str = "auto"
    chunks: int | None = None

    def __post_init__(self) -> None:
        for name, value in (
            ("dim", self.dim),
            ("chunks", 1 if self.chunks is None else self.chunks),
        ):
            if isinstance(value, bool) or not isinstance(value, int):
                raise TypeError(f"{name} must be an int, got {value!r}")
            if not 1 <= value < 2**63:
                raise ValueError(f"{name} must be at least 1 and below 2**63, got {value}")
        if self.strategy not in STRATEGIES and not HYBRID.fullmatch(str(self.strategy)):
            raise ValueError(
                f"strategy must be one of {STRATEGIES} or a hybrid such as 'heads4xring2', "
                f"got {self.strategy!r}"
            )
        object.__setattr__(self, "_group_name", name_of(self.group))

    @property
    def group_name(self) -> str:
        return self._group_name  # type: ignore[attr-defined]

    @property
    def strategy_name(self) -> str:
        """`strategy`, with `"heads"` in place of its other name."""
        return "heads" if self.strategy == "ulysses" else self.strategy

    @property
    def settings(self) -> dict[str, object]:
        """What the ranks must agree on."""
        return {"dim": self.dim, "strategy": self.strategy_name, "chunks": self.chunks}

    def __deepcopy__(self, memo: dict[int, object]) -> "SequenceParallel":
        return self  # it is immutable, and a process group cannot be copied
