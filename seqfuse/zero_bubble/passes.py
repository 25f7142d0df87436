"""Backward in two passes: B for the input's gradient, which the previous stage awaits, then W.

B notes the cotangents of each node where a parameter's path joins the input's. W restarts from
those nodes one by one, so it repeats nothing of the chain between them.
"""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from seqfuse.core.torch_internals import creation_number, is_view

Edge = tuple[Node, int]
Cotangents = dict[Edge, Tensor]


class _Graph:
    """The autograd graph below one node."""

    def __init__(self, root: Node) -> None:
        self.consumers: dict[Node, list[Node]] = {root: []}
        queue = [root]
        for node in queue:
            for child in dict.fromkeys(child for child, _ in _edges(node)):
                if child not in self.consumers:
                    queue.append(child)
                self.consumers.setdefault(child, []).append(node)

    def above(self, nodes: Iterable[Node]) -> set[Node]:
        """The nodes that run in a pass that asks for the gradients going into `nodes`."""
        found, queue = set[Node](), [node for node in nodes if node in self.consumers]
        while queue:
            fresh = [node for node in self.consumers[queue.pop()] if node not in found]
            found.update(fresh)
            queue += fresh
        return found

    def leaves_of_tree(self, node: Node, useful: set[Node]) -> list[Edge] | None:
        """The `useful` leaves below `node`, or None if anything else leads to one of them."""
        leaves, queue = [], [node]
        for below in queue:
            if len(self.consumers[below]) > 1:
                return None
            children = dict.fromkeys(child for child, _ in _edges(below) if child in useful)
            queue += children
            leaves += [] if children else [(below, 0)]
        return leaves


@dataclass
class _Join:
    """A node that B ran, and whose `edges` lead to parameters but not to the input."""

    node: Node
    edges: list[Edge]
    cotangents: Cotangents = field(default_factory=dict)


@dataclass
class _Record:
    """What B leaves for W."""

    graph: _Graph
    run: set[Node]  # the nodes that lead to an input
    useful: set[Node]  # the parameters' nodes, and all that lead to one
    joins: list[_Join]
    ready: Cotangents  # on the parameters' side, from B already


_records = WeakIdKeyDictionary()  # by loss, so a record goes when its loss does


def backward_b(loss: Tensor, x: Tensor | Sequence[Tensor], model: nn.Module) -> None:
    """Add the gradient of the scalar `loss` to `x.grad` alone, and keep the graph for `backward_w`.

    Example:
        >>> model, x = nn.Linear(4, 4), torch.ones(2, 4, requires_grad=True)
        >>> loss = model(x).sum()
        >>> backward_b(loss, x, model)
        >>> x.grad is None, model.weight.grad is None
        (False, True)
        >>> backward_w(loss, model)
        >>> model.bias.grad
        tensor([2., 2., 2., 2.])
    """
    parameters = _checked(loss, model)
    inputs: list[Any] = list(x) if isinstance(x, (list, tuple)) else [x]
    if not inputs or not all(isinstance(t, Tensor) for t in inputs):
        raise TypeError(f"x must be a tensor or a list of tensors, got {type(x).__name__}")
    if not all(t.requires_grad for t in inputs):
        raise ValueError("x must require grad. A first stage needs no B: call backward_w alone")
    if loss in _records:
        raise RuntimeError("backward_b has already run for this loss: call backward_w next")

    inputs = list(dict.fromkeys(inputs))
    graph = _Graph(get_gradient_edge(loss).node)
    leaves = [get_gradient_edge(p).node for p in parameters]
    useful = graph.above(leaves) | set(leaves)
    targets = [(edge.node, edge.output_nr) for edge in map(get_gradient_edge, inputs)]
    joins, early = _cut(graph, useful, targets)
    ready: Cotangents = {}
    with contextlib.ExitStack() as hooks:
        for join in joins:
            hooks.enter_context(join.node.register_hook(functools.partial(_note, join, ready)))
        asked = [*inputs, *(GradientEdge(*edge) for edge in early)]
        grads = torch.autograd.grad(loss, asked, retain_graph=True, allow_unused=True)

    ready |= {e: g for e, g in zip(early, grads[len(inputs) :], strict=True) if g is not None}
    for t, grad in zip(inputs, grads, strict=False):
        if grad is not None and not t.retains_grad:  # or autograd has just added it
            _add_grad(t, grad)
    if run := graph.above(node for node, _ in targets):
        _records[loss] = _Record(
            graph, run, useful, [join for join in joins if join.cotangents], ready
        )


def backward_w(loss: Tensor, model: nn.Module) -> None:
    """Add the gradients of `loss` to `model`'s parameters alone, and free the graph.

    After `backward_b` it computes only what that left out. Without, it is an ordinary backward.
    """
    parameters = _checked(loss, model)
    record: _Record | None = _records.pop(loss, None)
    if record is None:
        if parameters:
            loss.backward(inputs=parameters)
        return
    asked = {get_gradient_edge(p).node for p in parameters}
    graph, ready = record.graph, record.ready
    useful = record.useful & (graph.above(asked) | asked)
    while record.joins:  # each node's tensors are freed as soon as it is done
        join = record.joins.pop(0)
        edges = [edge for edge in join.edges if edge[0] in useful]
        trees = [graph.leaves_of_tree(node, useful) for node, _ in edges]
        if all(tree is not None for tree in trees):
            _accumulate(join.cotangents, [leaf for tree in trees for leaf in tree or ()])
        else:
            ready |= _gradients(join.cotangents, edges)
    _accumulate(ready, [(node, 0) for node in asked])
    for node in record.run | useful:  # not those below an input, which are an earlier stage's
        _release(node)


def deallocate_output_tensor(out: Tensor) -> None:
    """Free the data of a stage's output once it is sent, and keep its `grad_fn`.

    Backward must then start from `torch.autograd.graph.get_gradient_edge(out)`.
    """
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, got {type(out).__name__}")
    if is_view(out):
        raise ValueError("out is a view, so its base would keep the memory: pass a clone")
    out.data = out.new_empty(1)


def _checked(loss: Tensor, model: nn.Module) -> list[nn.Parameter]:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, got {type(loss).__name__}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if loss.numel() != 1:
        raise ValueError(f"loss must be a scalar, got shape {tuple(loss.shape)}")
    if loss.grad_fn is None:
        raise ValueError("loss has no graph: compute it with gradients enabled")
    for module in model.modules():  # known by name, since importing those classes loads Dynamo
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if kinds & {"FSDPModule", "FullyShardedDataParallel"}:
            raise TypeError(
                "model is sharded by FSDP, which runs on other parameters than it shows: use a "
                "zero-bubble schedule of torch.distributed.pipelining"
            )
    return [p for p in model.parameters() if p.requires_grad]


def _add_grad(x: Tensor, grad: Tensor) -> None:
    with warnings.catch_warnings(action="ignore"):  # reading it warns where `x` is no leaf
        earlier = x.grad
    x.grad = grad.clone() if earlier is None else earlier.add_(grad)  # W may still read `grad`


def _edges(node: Node) -> list[Edge]:
    return [(child, index) for child, index in node.next_functions if child is not None]


def _cut(graph: _Graph, useful: set[Node], targets: list[Edge]) -> tuple[list[_Join], list[Edge]]:
    """The nodes that W restarts from, and the edges whose gradient B must fetch for it.

    What several nodes lead to (a norm that is used twice, a shared embedding) cannot be asked of
    one of them without running the chain down to the others. B fetches those gradients.
    """
    ends = dict.fromkeys(node for node, _ in targets)
    while True:
        run = graph.above(ends)
        beyond = {
            node: [edge for edge in _edges(node) if edge[0] in useful and edge[0] not in run]
            for node in _latest_first(run)
        }
        fresh = (child for edges in beyond.values() for child, _ in edges if child not in ends)
        shared = dict.fromkeys(child for child in fresh if len(graph.consumers[child]) > 1)
        if not shared:
            break
        ends |= shared
    early = dict.fromkeys(edge for edges in beyond.values() for edge in edges if edge[0] in ends)
    joins = [
        _Join(node, list(dict.fromkeys(edge for edge in edges if edge not in early)))
        for node, edges in beyond.items()
    ]
    return [join for join in joins if join.edges], list(early)


def _note(
    join: _Join,
    ready: Cotangents,
    results: Sequence[Tensor | None],
    cotangents: Sequence[Tensor | None],
) -> None:
    """Keep what `join.node` received and gave in B.

    Most custom Functions compute every gradient, whether it was asked for or not.
    """
    for edge, result in zip(join.node.next_functions, results, strict=True):
        if edge in join.edges and result is not None:
            ready[edge] = ready[edge] + result if edge in ready else result
    join.edges = [edge for edge in join.edges if edge not in ready]
    if join.edges:
        join.cotangents = {(join.node, i): g for i, g in enumerate(cotangents) if g is not None}


def _accumulate(cotangents: Cotangents, leaves: list[Edge]) -> None:
    if cotangents and leaves:
        with _restarting(cotangents) as roots:
            inputs = [GradientEdge(*leaf) for leaf in leaves]
            torch.autograd.backward(roots, list(cotangents.values()), inputs=inputs)


def _gradients(cotangents: Cotangents, edges: list[Edge]) -> Cotangents:
    with _restarting(cotangents) as roots:
        inputs = [GradientEdge(*edge) for edge in edges]
        grads = torch.autograd.grad(roots, inputs, list(cotangents.values()), allow_unused=True)
    return {edge: grad for edge, grad in zip(edges, grads, strict=True) if grad is not None}


@contextlib.contextmanager
def _restarting(cotangents: Cotangents) -> Iterator[list[GradientEdge]]:
    """The roots of a pass. Tensor hooks have changed their cotangents once, and must not again."""

    def restore(known: Mapping[int, Tensor], given: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(known.get(i, grad) for i, grad in enumerate(given))

    by_node: defaultdict[Node, dict[int, Tensor]] = defaultdict(dict)
    for (node, index), cotangent in cotangents.items():
        by_node[node][index] = cotangent
    with contextlib.ExitStack() as hooks:
        for node, known in by_node.items():
            hooks.enter_context(node.register_prehook(functools.partial(restore, known)))
        yield [GradientEdge(*edge) for edge in cotangents]


def _release(node: Node) -> None:
    """Drop what a node saved. Autograd does so only for nodes that run in the last pass."""
    for name in _saved_names(type(node)):
        with contextlib.suppress(RuntimeError):  # freed already
            saved = getattr(node, name)
            for tensor in saved if isinstance(saved, tuple) else (saved,):
                with contextlib.suppress(RuntimeError):  # absent, or under a checkpoint's hooks
                    tensor.register_hooks(lambda _: None, _freed)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _freed(_: None) -> NoReturn:
    raise RuntimeError("Trying to backward through the graph a second time: backward_w freed it")


def _latest_first(nodes: Iterable[Node]) -> list[Node]:
    """The nodes in backward's own order.

    That puts collectives in one order on ranks whose graphs differ.
    """
    return sorted(nodes, key=creation_number, reverse=True)
