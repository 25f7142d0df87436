"""ColossalAI's 3D operations, which name their groups by `ParallelMode`."""

import enum
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from seqfuse.comm import collectives
from seqfuse.comm.group import by_name, name_of, rank_and_size
from seqfuse.core import checks
from seqfuse.tensor_parallel import cube


class ParallelMode(enum.Enum):
    PARALLEL_3D_INPUT = "3d_input"
    PARALLEL_3D_WEIGHT = "3d_weight"
    PARALLEL_3D_OUTPUT = "3d_output"


class ParallelContext:
    """The groups that `init_3d_groups` made."""

    def __init__(self) -> None:
        self.names: dict[ParallelMode, str] = {}

    def get_local_rank(self, parallel_mode: ParallelMode) -> int:
        return rank_and_size(self.name_of(parallel_mode))[0]

    def get_world_size(self, parallel_mode: ParallelMode) -> int:
        return rank_and_size(self.name_of(parallel_mode))[1]

    def get_group(self, parallel_mode: ParallelMode) -> dist.ProcessGroup:
        return by_name(self.name_of(parallel_mode))

    def name_of(self, parallel_mode: ParallelMode) -> str:
        if not isinstance(parallel_mode, ParallelMode):
            raise TypeError(f"a parallel mode must be a ParallelMode, got {parallel_mode!r}")
        if not self.names:
            raise ValueError("there is no 3D process group: call init_3d_groups(depth) first")
        return self.names[parallel_mode]


global_context = ParallelContext()


def init_3d_groups(depth: int) -> DeviceMesh:
    """Arrange the depth³ ranks in a cube. Every rank must call it.

    Rank i + depth·j + depth²·k is number i in its WEIGHT group, j in INPUT and k in OUTPUT.
    """
    mesh = cube.cube_mesh(depth)
    global_context.names = {ParallelMode(f"3d_{axis}"): name_of(mesh[axis]) for axis in cube.AXES}
    return mesh


def _groups(depth: int, *modes: ParallelMode) -> list[str]:
    names = [global_context.name_of(mode) for mode in modes]
    if len(set(modes)) != len(modes):
        raise ValueError(f"the parallel modes must differ, got {[mode.name for mode in modes]}")
    ranks = rank_and_size(names[0])[1]
    if not checks.is_int(depth) or depth != ranks:
        raise ValueError(f"depth must be {ranks}, as in init_3d_groups, got {depth!r}")
    return names


class _Matmul:
    FORM: ClassVar[str]
    DIMS: ClassVar[tuple[int, int, int]] = 0, -1, 0

    @classmethod
    def apply(
        cls,
        A: Tensor,
        B: Tensor,
        depth: int,
        input_parallel_mode: ParallelMode,
        weight_parallel_mode: ParallelMode,
        output_parallel_mode: ParallelMode,
        input_dim: int | None = None,
        weight_dim: int | None = None,
        output_dim: int | None = None,
    ) -> Tensor:
        """Gather A and B over the first two groups, multiply, and reduce-scatter over the third."""
        groups = _groups(depth, input_parallel_mode, weight_parallel_mode, output_parallel_mode)
        dims = input_dim, weight_dim, output_dim
        a, b, result = (
            cube.Cut(default if dim is None else dim, group)
            for dim, default, group in zip(dims, cls.DIMS, groups, strict=True)
        )
        return cube.matmul(cls.FORM, A, B, (a, b, result))


class Matmul_AB_3D(_Matmul):
    """A·B. The default dims are 0, -1 and 0."""

    FORM = "AB"


class Matmul_ABT_3D(_Matmul):
    """A·Bᵀ. The default dims are 0, -1 and 0."""

    FORM = "ABT"


class Matmul_ATB_3D(_Matmul):
    """Aᵀ·B, with leading axes flattened. The default dims are 0, 0 and -1."""

    FORM, DIMS = "ATB", (0, 0, -1)


class _WithVector:
    ADDS: ClassVar[bool]

    @classmethod
    def apply(
        cls,
        input_: Tensor,
        bias: Tensor,
        depth: int,
        input_parallel_mode: ParallelMode,
        weight_parallel_mode: ParallelMode,
        output_parallel_mode: ParallelMode,
    ) -> Tensor:
        """`bias` counts where the input and output ranks are equal; elsewhere its grad is None."""
        modes = input_parallel_mode, weight_parallel_mode, output_parallel_mode
        across, along, output = _groups(depth, *modes)
        vector = cube.vector_for(input_, bias, across, along, rank_and_size(output)[0])
        return input_ + vector if cls.ADDS else input_ * vector


class Add_3D(_WithVector):
    """Adds a sharded vector along the last axis."""

    ADDS = True


class Mul_3D(_WithVector):
    """Multiplies by a sharded vector along the last axis."""

    ADDS = False


class Sum_3D:
    """Sums over `dim` and over the group. Backward sums the replicas' cotangents."""

    @staticmethod
    def apply(
        input_: Tensor, dim: int, depth: int, parallel_mode: ParallelMode, keepdim: bool = False
    ) -> Tensor:
        return cube.sum_over(input_, dim, _groups(depth, parallel_mode)[0], keepdim)


class Reduce_3D:
    """Sums over the group. Backward is the identity."""

    @staticmethod
    def apply(input_: Tensor, *arguments: Any) -> Tensor:
        """Takes `(input_, depth, parallel_mode)`, or `(input_, dim, depth, parallel_mode)`."""
        if len(arguments) not in (2, 3):
            raise TypeError(
                "Reduce_3D takes (input_, depth, parallel_mode), with an optional dim before "
                f"depth; got {1 + len(arguments)} arguments"
            )
        if not isinstance(input_, Tensor):
            raise TypeError(f"input_ must be a tensor, got {type(input_).__name__}")
        return collectives.ReduceForward.apply(input_, _groups(*arguments[-2:])[0])
