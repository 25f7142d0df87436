"""Runs an op on shards, behind the signature that it has on one device."""

import torch
import torch.distributed as dist

import seqfuse


class _Replicated(torch.autograd.Function):
    """Averages a gradient over the ranks, as DDP does, but in float64."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        total = grad.to("cpu", torch.float64, copy=True).contiguous()
        dist.all_reduce(total, group=ctx.group)
        return (total / dist.get_world_size(ctx.group)).to(grad), None


def sharded(op, parallel, sizes=None, tell=False):
    """`op` between `split` and `gather`. With `tell`, it is given `shard_sizes`."""
    group, dim = parallel.group, parallel.dim

    def run(**arguments):
        for name, value in arguments.items():
            if name in ("x", "q", "k", "v"):
                arguments[name] = seqfuse.split(value, dim, group, sizes)
            elif isinstance(value, torch.Tensor) and value.requires_grad:
                arguments[name] = _Replicated.apply(value, group)
        result = op(**arguments, parallel=parallel, shard_sizes=sizes if tell else None)
        if isinstance(result, tuple):
            return tuple(seqfuse.gather(part, dim, group) for part in result)
        return seqfuse.gather(result, dim, group)

    return run


def average_gradients(module):
    for parameter in module.parameters():
        if parameter.requires_grad:
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()
