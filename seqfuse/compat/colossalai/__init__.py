"""ColossalAI's 1D linears, lazy construction, zero-bubble backward and 3D operations."""

from seqfuse.compat.colossalai.linear import Linear1D_Col, Linear1D_Row, LinearWithGradAccum
from seqfuse.compat.colossalai.parallel_3d import (
    Add_3D,
    Matmul_AB_3D,
    Matmul_ABT_3D,
    Matmul_ATB_3D,
    Mul_3D,
    ParallelMode,
    Reduce_3D,
    Sum_3D,
    global_context,
    init_3d_groups,
)
from seqfuse.lazy.context import LazyInitContext
from seqfuse.tensor_parallel.sharded_parameters import is_distributed_tensor
from seqfuse.zero_bubble.passes import backward_b, backward_w, deallocate_output_tensor
from seqfuse.zero_bubble.weight_grad_store import WeightGradStore

__all__ = [
    "Add_3D",
    "LazyInitContext",
    "Linear1D_Col",
    "Linear1D_Row",
    "LinearWithGradAccum",
    "Matmul_ABT_3D",
    "Matmul_AB_3D",
    "Matmul_ATB_3D",
    "Mul_3D",
    "ParallelMode",
    "Reduce_3D",
    "Sum_3D",
    "WeightGradStore",
    "backward_b",
    "backward_w",
    "deallocate_output_tensor",
    "global_context",
    "init_3d_groups",
    "is_distributed_tensor",
]
