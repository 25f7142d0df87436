"""Makes compiled code run the same exchanges in the same order on every rank.

Each rank compiles a graph of its own, and the compiler decides by shapes. On an empty shard it
drops an op whose result is empty, and on uneven shards it orders or recomputes ops differently.

So while a graph is traced for compiling, each call that communicates is replaced by its op's
ordered twin (see `ordered_ops.py`). PyTorch's own ordered effect cannot serve, since it does
not survive a checkpoint.

- Each call waits for the ticket of the one before it, in forward and in backward.
- A call is computed again only if a checkpoint asks for that and its backward is in the graph.
  Then the checkpoint's first backward call waits for it, whether its results are needed or not.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from seqfuse.comm.ordered_ops import COPY, REDUCED, TICKET, hold_in_place, new_ticket, ordered_twin
from seqfuse.core.torch_internals import outside_modes

AUTOGRAD = torch._C.DispatchKey.Autograd
RECOMPUTE = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
SAVE = CheckpointPolicy.MUST_SAVE


def keep_in_order(op: Any, when: Callable[[Mapping[str, Any]], bool] = lambda _: True) -> None:
    """Declare that `op` communicates. It must return tensors, and change none of its arguments.

    Args:
        op: an overload, such as `torch.ops.seqfuse.all_to_all.default`.
        when: whether a call communicates, from its arguments by name.
    """
    ordered, names = ordered_twin(op), [argument.name for argument in op._schema.arguments]

    def trace(*arguments: Any) -> Any:
        tracer = _compiling_tracer()
        if tracer is None or not when(dict(zip(names, arguments, strict=False))):
            return op._op_dk(AUTOGRAD, *arguments)
        last = next(iter(reversed(tracer.graph.nodes)), None)
        results = op._op_dk(AUTOGRAD, *arguments)
        # There is no new node while a checkpoint replays its results.
        for node in [node for node in _nodes_after(tracer.graph, last) if node.target is op]:
            hold_in_place(ordered)
            _mark_if_in_backward(node)
            first = results if isinstance(results, Tensor) else results[0]
            chain = vars(tracer).setdefault("seqfuse_chain", _Chain())
            chain.add(_ordered_call(node, ordered), first.grad_fn)
        return results

    # Only tracing uses these kernels. Autograd's place is above a checkpoint's own marks.
    op.py_impl(AUTOGRAD)(trace)


def has_backward(graph: Graph) -> bool:
    """Whether `graph`, which is being traced, will hold a backward too."""
    return bool(_cotangent(graph))


def memory_budget(node: Node) -> float:
    """The share of its activations that the compiler may keep, in the graph of `node`."""
    from torch._functorch import config

    annotations: dict[str, Any] = node.meta.get("custom", {})
    return annotations.get("_region_activation_memory_budget", config.activation_memory_budget)


@dataclass
class _Call:
    node: Node
    ticket: Node
    policy: CheckpointPolicy | None  # what a checkpoint asked for

    @property
    def checkpoint(self) -> int | None:
        return self.node.meta.get("ac_graph_id")

    @property
    def after(self) -> Sequence[Node]:
        nodes: Any = self.node.args[0]
        return nodes

    def wait_for(self, nodes: Sequence[Node]) -> None:
        self.node.update_arg(0, list(nodes))
        if "eager_input_vals" in self.node.meta:  # Inductor takes the arguments' strides from them
            (_, *others), keywords = self.node.meta["eager_input_vals"]
            self.node.meta["eager_input_vals"] = ([n.meta["val"] for n in nodes], *others), keywords

    def mark(self, policy: CheckpointPolicy | None) -> None:
        for node in (self.node, *self.node.users):
            node.meta["recompute"] = policy

    def keep_out_of_backward_if_saved(self) -> None:
        """Tag the call as belonging to forward alone, if its results are saved.

        The default partitioner would copy the call into backward too, for its side effect.
        """
        saved = self.node.meta["recompute"] is SAVE and memory_budget(self.node) > 0
        self.node.meta["partitioner_tag"] = "must_be_in_forward" if saved else "is_forward"


@dataclass
class _Chain:
    """The calls that have been traced into one graph."""

    forward: list[_Call] = field(default_factory=list)
    backward: list[_Call] = field(default_factory=list)
    recomputed: dict[int | None, _Call] = field(default_factory=dict)  # each checkpoint's first

    def add(self, call: _Call, grad_fn: Any) -> None:
        if _in_backward(call.node):
            # On an empty shard the cotangent may be made of zeros that forward could compute too.
            earlier = [other.ticket for other in self.backward[-1:]]
            call.wait_for(earlier or _cotangent(call.node.graph))
            self.backward.append(call)
            running: Any = torch._C._current_autograd_node()
            if running is not None and (own := running.metadata.pop("seqfuse", None)) is not None:
                self._recompute(own)
            for earlier_call in self.forward:  # tracing backward began by resetting their tags
                earlier_call.keep_out_of_backward_if_saved()
            return
        call.wait_for([other.ticket for other in self.forward[-1:]] or _decoy(call))
        call.mark(SAVE)
        self.forward.append(call)
        if grad_fn is not None and call.policy in RECOMPUTE:
            grad_fn.metadata["seqfuse"] = call
        if memory_budget(call.node) == 0 and (cotangent := _cotangent(call.node.graph)):
            # Nothing is saved, whatever its mark. So all ranks compute every call again.
            _insert(call.ticket, TICKET, ([call.ticket, *cotangent],), call.ticket.meta["val"], {})

    def _recompute(self, call: _Call) -> None:
        """Have `call` computed again in backward, before the first call there that needs it.

        Backward reaches a checkpoint's calls from the last to the first.
        """
        call.mark(call.policy)
        call.wait_for([])
        inside = {n for n in call.node.graph.nodes if _in_checkpoint(n, call.checkpoint)}
        _save_what_leaves(call.node.graph, inside, {other.ticket for other in self.forward})
        if (later := self.recomputed.get(call.checkpoint)) is not None:
            later.wait_for([call.ticket])
        else:
            end = max(node.meta["seq_nr"] for node in inside)  # autograd's count of its nodes
            first = next(other for other in self.backward if other.node.meta["seq_nr"] <= end)
            first.wait_for([*first.after, call.ticket])
        self.recomputed[call.checkpoint] = call


def _compiling_tracer() -> Any:
    """AOTAutograd's tracer, or None. An exported program keeps the plain ops."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    functional = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    mode = None if functional is None or torch.compiler.is_exporting() else get_proxy_mode()
    return None if mode is None else mode.tracer


def _mark_if_in_backward(node: Node) -> None:
    """Tag `node` as part of backward, if it is.

    The backward of an `autograd.Function` is traced without the marks that the rest has.

    The cotangents get theirs once forward has been traced.
    """
    if not _in_backward(node) and any(map(_in_backward, _cotangent(node.graph))):
        running: Any = torch._C._current_autograd_node()
        for marked in (node, *node.users):
            marked.meta.update(partitioner_tag="is_backward", seq_nr=running._sequence_nr())
            marked.meta.pop("recompute", None)


def _ordered_call(node: Node, ordered: Any) -> _Call:
    """Puts `ordered` in the place of `node`. The nodes of its results stay: the tracer has them."""
    value = node.meta["val"]
    values: Any = (value,) if isinstance(value, Tensor) else value
    with outside_modes(), values[0].fake_mode:
        ticket = new_ticket()
    call = _insert(node.prev, ordered, ([], *node.args), (*values, ticket), node.meta)
    if "eager_input_vals" in node.meta:
        arguments, keywords = node.meta.pop("eager_input_vals")
        call.meta["eager_input_vals"] = ([], *arguments), keywords
    if isinstance(value, Tensor):
        node.target, node.args = operator.getitem, (call, 0)
    else:
        call.meta.update({k: node.meta[k] for k in ("unbacked_bindings",) if k in node.meta})
        node.replace_all_uses_with(call)
        node.graph.erase_node(node)
    given = _insert(call, operator.getitem, (call, len(values)), ticket, call.meta)
    return _Call(call, given, call.meta.get("recompute"))


def _decoy(first: _Call) -> list[Node]:
    """Under a memory budget, a node whose recomputation the partitioner may weigh.

    If it finds none, it disregards the marks and saves only the graph's inputs, or else crashes.
    """
    if not 0 < memory_budget(first.node) < 1:
        return []
    ticket = first.ticket.meta["val"]
    with outside_modes(), ticket.fake_mode:
        values = torch.empty(8, device="cpu"), new_ticket()
    wide = _insert(first.node.prev, torch.ops.aten.empty.memory_format, ([8],), values[0], {})
    wide.kwargs = {"dtype": values[0].dtype, "device": values[0].device}
    return [_insert(wide, REDUCED, (wide,), values[1], {})]


def _save_what_leaves(graph: Graph, checkpoint: set[Node], tickets: set[Node]) -> None:
    """Mark the results that leave a checkpoint as saved.

    Otherwise any later op's backward may start the recomputation, on some ranks only.
    """
    outside = [n for n in graph.nodes if n not in checkpoint and not _in_backward(n)]
    used = (_base(n) for user in outside if _base(user) is user for n in user.all_input_nodes)
    for node in dict.fromkeys(node for node in used if node in checkpoint):
        value = node.meta.get("val")
        if node in tickets or node.meta.get("recompute") not in RECOMPUTE:
            continue
        if isinstance(value, Tensor) and node.target is operator.getitem:
            # One of an op's results cannot be saved while the op is computed again. A copy can.
            users = list(node.users)
            copy = _insert(node, COPY, (node,), value, node.meta)
            copy.meta["recompute"] = SAVE
            for user in users:
                user.replace_input_with(node, copy)
        elif isinstance(value, Tensor):
            node.meta["recompute"] = SAVE


def _base(node: Node) -> Node:
    """The node that `node` is a view of, or else itself."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return _base(source.args[0]) if getattr(source.target, "is_view", False) else node


def _insert(
    after: Node, target: Any, arguments: tuple[Any, ...], value: Any, like: Mapping[str, Any]
) -> Node:
    """A new node, which has the marks and the origin in `like`."""
    with after.graph.inserting_after(after):
        node = after.graph.call_function(target, arguments)
    own = "val", "tensor_meta", "eager_input_vals", "unbacked_bindings"
    node.meta = {key: item for key, item in like.items() if key not in own} | {"val": value}
    return node


def _nodes_after(graph: Graph, last: Node | None) -> Iterator[Node]:
    for node in reversed(graph.nodes):
        if node is last:
            return
        yield node


def _cotangent(graph: Graph) -> list[Node]:
    """One of backward's inputs. There is none in inference."""
    inputs = graph.find_nodes(op="placeholder")
    return [node for node in inputs if str(node.target).startswith("tangents")][:1]


def _in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _in_checkpoint(node: Node, checkpoint: int | None) -> bool:
    return node.meta.get("ac_graph_id") == checkpoint and not _in_backward(node)
