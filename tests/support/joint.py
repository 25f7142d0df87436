"""A `JointAttention` as a function of plain tensors, on one device or on shards."""

import torch

import seqfuse
from tests.support import layers
from tests.support.compare import assert_accurate
from tests.support.sharded import averaged


def as_function(layer, sizes=None, tell=False, **options):
    def run(x, context, bias=None, **state):
        keywords = options | {"bias": bias}
        if layer.parallel is None:
            return torch.func.functional_call(layer, state, (x, context), keywords)
        state = {name: averaged(tensor) for name, tensor in state.items()}
        keywords |= {"shard_sizes": sizes if tell else None}
        keywords["bias"] = None if bias is None else averaged(bias)
        arguments = seqfuse.split(x, 1, None, sizes), averaged(context)
        y, y_context = torch.func.functional_call(layer, state, arguments, keywords)
        return seqfuse.gather(y, 1), y_context

    return run


def check_joint(layer, tensors, sizes=None, tell=False, **options):
    """`tensors` are x, the context and perhaps a bias."""

    def formula(x, context, bias=None, **state):
        return layers.joint_attention(layer, state, x, context, bias=bias, **options)

    ours = as_function(layer, sizes, tell, **options)
    assert_accurate(ours, formula, tensors | dict(layer.named_parameters()))
