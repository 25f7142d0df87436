"""The attention modules, and the names of the tensor-parallel and lazy ones."""

import sys

from seqfuse.lazy import context, record
from seqfuse.lazy.context import LazyInitContext
from seqfuse.nn.cross_attention import CrossAttention
from seqfuse.nn.joint_attention import JointAttention
from seqfuse.nn.multihead_attention.module import MultiheadAttention
from seqfuse.nn.norm import RMSNorm
from seqfuse.nn.self_attention import SelfAttention
from seqfuse.tensor_parallel import (
    attention,
    attention_checks,
    linear_base,
    parallel_linear,
    sharded_parameters,
)
from seqfuse.tensor_parallel.attention import TensorParallelAttention
from seqfuse.tensor_parallel.parallel_linear import ColumnParallelLinear, RowParallelLinear

__all__ = [
    "ColumnParallelLinear",
    "CrossAttention",
    "JointAttention",
    "LazyInitContext",
    "MultiheadAttention",
    "RMSNorm",
    "RowParallelLinear",
    "SelfAttention",
    "TensorParallelAttention",
]

# Pickled modules name the file that each class and function was defined in when they were saved.
sys.modules.update(
    {
        f"{__name__}.parallel_linear": parallel_linear,
        f"{__name__}.sharded_parameters": sharded_parameters,
        f"{__name__}.tensor_parallel_attention": attention,
        f"{__name__}.tensor_parallel_checks": attention_checks,
        f"{__name__}.linear_base": linear_base,
        f"{__name__}.lazy": context,
        f"{__name__}.lazy_record": record,
    }
)
