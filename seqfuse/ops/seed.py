"""Draws the dropout seed so that a compiled backward gets the seed of its forward.

Under an activation memory budget the compiler computes cheap nodes again in backward, random ones
too. So a traced draw is an op of its own, and its node is marked as one to keep.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from seqfuse.comm.ordering import has_backward, memory_budget
from seqfuse.core.torch_internals import in_functorch_transform
from seqfuse.layout.dropout import new_seed


def draw_seed(device: torch.device) -> Tensor:
    """The next seed from torch's generator for `device`, in eager and in compiled code alike."""
    # `vmap` decides whether samples share random numbers, and it sees only torch's own draws.
    if not torch.compiler.is_compiling() or in_functorch_transform():
        return new_seed(device)
    # The compiler merges ops whose arguments are equal, but never two empty tensors.
    seed: Tensor = _op(torch.empty(2, dtype=torch.int32, device=device))
    return seed


def _draw_and_mark(like: Tensor) -> Tensor:
    from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    with torch._C._AutoDispatchBelowAutograd():
        seed: Tensor = _op(like)
    if (mode := get_proxy_mode()) is not None:
        traced = get_proxy_slot(mb_unwrap_functional_tensor(seed), mode.tracer, None)
        if traced is not None:
            traced.proxy.node.meta["recompute"] = _policy(traced.proxy.node)
    return seed


def _policy(node: torch.fx.Node) -> CheckpointPolicy:
    """Whether the seed's node is saved for backward, or drawn again.

    A budget of 0 keeps nothing, however it is marked. A random node that is marked to be computed
    again, though, gets the generator's earlier state.
    """
    keeps = memory_budget(node) > 0 or not has_backward(node.graph)
    return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.MUST_RECOMPUTE


_library = torch.library.Library("seqfuse", "FRAGMENT")
_library.define(
    "draw_seed(Tensor like) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.pt2_compliant_tag),
)
_library.impl("draw_seed", lambda like: new_seed(like.device), "CompositeExplicitAutograd")
# Autograd's place in the dispatcher is above the tracer and above a checkpoint's own marks.
_library.impl("draw_seed", _draw_and_mark, "Autograd")
torch.library.register_fake("seqfuse::draw_seed", torch.empty_like, lib=_library)
_op = torch.ops.seqfuse.draw_seed.default
