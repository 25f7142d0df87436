"""The record behind lazy tensors: which ops make a value, and how to run them after all."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqfuse.core.torch_internals import version

_numbers = itertools.count()


@dataclass(eq=False)
class Value:
    """A tensor that has no data yet."""

    meta: Tensor
    origin: "Op"
    writes: list["Op"]  # one list for all values that share their memory


@dataclass(eq=False)
class Op:
    """One call. Its lazy arguments are `Value`s; real ones are kept, and must not change."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    device: torch.device
    seed: int | None = None  # so that a random op gives the same values whenever it is run
    outputs: list[Value] = field(default_factory=list)
    number: int = field(default_factory=lambda: next(_numbers))

    def __post_init__(self) -> None:
        self.inputs = found(Value, (self.args, self.kwargs))
        self._real = [(t, version(t)) for t in found(Tensor, (self.args, self.kwargs))]

    def run(self, tensors: dict[Value, Tensor]) -> None:
        if any(version(tensor) != then for tensor, then in self._real):
            raise RuntimeError(
                "a real tensor that a lazy one is computed from has been changed in place since: "
                "use a clone of it inside LazyInitContext"
            )
        args, kwargs = replaced(Value, tensors.__getitem__, (self.args, self.kwargs))
        with contextlib.nullcontext() if self.seed is None else seeded(self.seed, self.device):
            results = found(Tensor, self.function(*args, **kwargs))
        tensors.update(zip(self.outputs, results, strict=True))


def compute(values: Sequence[Value]) -> list[Tensor]:
    """Run the ops that `values` depend on, and no others, in their first order."""
    needed, queue = set[Op](), [(value, next(_numbers)) for value in values]
    while queue:
        value, read_at = queue.pop()
        for op in (value.origin, *value.writes):
            if op.number < read_at and op not in needed:
                needed.add(op)
                queue += [(read, op.number) for read in op.inputs]
    ops = sorted(needed, key=lambda op: op.number)
    last_use = {value: op for op in ops for value in (*op.inputs, *op.outputs)}
    tensors: dict[Value, Tensor] = {}
    with torch.no_grad():
        for op in ops:
            op.run(tensors)
            for value in {*op.inputs, *op.outputs}.difference(values):
                if last_use[value] is op:
                    del tensors[value]
    return [tensors[value] for value in values]


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed from torch's generator, which advances by the same amount on every rank."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators of the CPU and of `device`, and restores them afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


def found(kind: type[Any], tree: object) -> list[Any]:
    """The instances of `kind` in nested lists, tuples and dicts."""
    if isinstance(tree, kind):
        return [tree]
    if not isinstance(tree, (list, tuple, dict)):
        return []
    branches = tree.values() if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in found(kind, branch)]


def replaced(kind: type[Any], function: Any, tree: Any) -> Any:
    """`tree` with `function` applied to each instance of `kind`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: replaced(kind, function, branch) for key, branch in tree.items()}
    if isinstance(tree, (list, tuple)):
        branches = [replaced(kind, function, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return tree
