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


def averaged(tensor, group=None):
    """`tensor`, whose gradient is the mean of the ranks'."""
    return _Replicated.apply(tensor, group)


def sharded(op, parallel, sizes=None, tell=False, replicated=(0, 0)):
    """`op` between `split` and `gather`. With `tell`, it is given `shard_sizes`."""
    group, dim, (front, back) = parallel.group, parallel.dim, replicated

    def around(x, ends, middle):
        if not front + back:
            return middle(x)
        first, shard, last = x.split([front, x.shape[1] - front - back, back], 1)
        return torch.cat([ends(first), middle(shard), ends(last)], 1)

    def enter(x):
        return around(
            x, lambda t: _Replicated.apply(t, group), lambda t: seqfuse.split(t, dim, group, sizes)
        )

    def leave(y):
        return around(y, lambda t: t, lambda t: seqfuse.gather(t, dim, group))

    def run(**arguments):
        for name, value in arguments.items():
            if name in ("x", "q", "k", "v"):
                arguments[name] = enter(value)
            elif isinstance(value, torch.Tensor) and value.requires_grad:
                arguments[name] = _Replicated.apply(value, group)
        options = {"shard_sizes": sizes if tell else None, "replicated": replicated}
        result = op(**arguments, parallel=parallel, **options)
        return tuple(map(leave, result)) if isinstance(result, tuple) else leave(result)

    return run


def average_gradients(module):
    for parameter in module.parameters():
        if parameter.requires_grad:
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()


def cut(rng, length, ranks):
    """Random shard sizes, some of them 0."""
    cuts = [0, *sorted(rng.randint(0, length) for _ in range(ranks - 1)), length]
    return tuple(cuts[i + 1] - cuts[i] for i in range(ranks))
