"""The ops that `ordering.py` puts into a compiled graph. Nothing else calls them.

A ticket is a tensor of one byte whose value means nothing. An op that takes one cannot run before
the op that gave it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("seqfuse", "FRAGMENT")
_latest: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()  # of each graph


def new_ticket() -> Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def ordered_twin(op: Any) -> Any:
    """`op` with a side effect, tickets before its arguments, and a ticket after its results."""

    def run(after: list[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
        results = op(*arguments)
        return *((results,) if isinstance(results, Tensor) else results), new_ticket()

    arguments = str(op._schema).partition("(")[2].rpartition(") ->")[0]
    results = ", ".join(["Tensor"] * (len(op._schema.returns) + 1))
    name = op._schema.name.removeprefix("seqfuse::")
    ordered = _define(f"ordered_{name}", f"(Tensor[] after, {arguments}) -> ({results})", run)
    return torch.fx.has_side_effect(ordered)


@functools.cache
def hold_in_place(ordered: Any) -> None:
    """Make Inductor's scheduler run each call of `ordered` after the ordered call before it.

    Tickets cannot say that of a recomputed call, whose arguments are those that it has in forward.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def lower(*arguments: Any, **keywords: Any) -> Any:
        graph, start = V.graph, len(V.graph.operations)
        results = lowering.fallback_handler(ordered)(*arguments, **keywords)
        call: Any = next(
            new for new in graph.operations[start:] if getattr(new, "op_overload", None) is ordered
        )
        if graph in _latest:
            graph.additional_buffer_deps[call.get_operation_name()].add(_latest[graph])
        _latest[graph] = call.get_name()
        return results

    lowering.add_needs_realized_inputs(ordered)
    lowering.register_lowering(ordered, type_promotion_kind=None)(lower)


def _define(name: str, schema: str, run: Callable[..., Any]) -> Any:
    tags = torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
    _library.define(name + schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqfuse::{name}", run, lib=_library)
    return getattr(torch.ops.seqfuse, name).default


# A ticket that comes after any tensors.
TICKET = torch.fx.has_side_effect(
    _define("ticket", "(Tensor[] after) -> Tensor", lambda after: new_ticket())
)
# A copy that the compiler does not optimise away.
COPY = _define("copy", "(Tensor x) -> Tensor", torch.clone)
# A ticket from a tensor of over four bytes, which the partitioner therefore takes for a reduction.
REDUCED = _define("reduced", "(Tensor x) -> Tensor", lambda x: new_ticket())
