"""One call of a model: its own forward, on stand-ins that split and gather the tokens.

They are made anew for each call, so they find whatever has wrapped the model's children since.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.comm.group import SequenceParallel
from seqfuse.integrations import nested
from seqfuse.integrations.diffusers import fused, hooks, per_token
from seqfuse.integrations.diffusers.carrier import Carrier
from seqfuse.integrations.diffusers.per_token import PerToken
from seqfuse.integrations.diffusers.plan import Blocks, ModelPlan, Parts
from seqfuse.integrations.diffusers.split import Split
from seqfuse.integrations.forwards import Arguments
from seqfuse.integrations.inputs import Inputs
from seqfuse.layout.sparse.rules import UserPattern


class StandIn:
    """An object, with `parts` in place of some of its attributes."""

    def __init__(self, original: Any, parts: Parts) -> None:
        self._original, self._parts = original, parts

    def __getattr__(self, name: str) -> Any:
        return self._parts[name] if name in self._parts else getattr(self._original, name)


class ModelStandIn(StandIn):
    """What a model's forward gets as `self`. The model would never get an attribute set on it."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_original", "_parts"):
            raise TypeError(
                f"{type(self._original).__name__}.forward has been replaced by one that keeps "
                f"{name} on the model, as TeaCache does. seqfuse cannot run that: use one of "
                "diffusers' own caches"
            )
        super().__setattr__(name, value)


class Run:
    """The state of one call.

    Args:
        inputs: the arguments of the model. Those with an entry for each token are cut in place.
        layers: the numbers of the blocks that get the `pattern`; None for all.
        key: tells the models apart.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: ModelPlan,
        inputs: Inputs,
        parallel: SequenceParallel | None,
        pattern: UserPattern | None,
        layers: tuple[int, ...] | None,
        key: str,
    ) -> None:
        self.model, self.plan, self.parallel, self.key = model, plan, parallel, key
        self.pattern, self.layers, self.gather = pattern, layers, plan.gather
        self.splits: dict[str, Split] = {}  # of the streams that are split now, by name
        self.cut_inputs: list[tuple[str, Tensor, int]] = []
        for name in plan.refuses:
            if inputs[name] is not None:
                raise TypeError(f"seqfuse cannot run a {type(model).__name__} with {name}")
        self.tokens = None if plan.tokens is None else plan.tokens(model, inputs)
        self.adjusted = {} if plan.adjust is None else plan.adjust(self, inputs)
        self.grid = None if self.pattern is None or plan.grid is None else plan.grid(model, inputs)
        for name, shape in plan.per_token.get("", {}).items():
            inputs[name] = self._own_input(name, inputs[name], str(shape))

    @property
    def split(self) -> Split | None:
        """How the model's main stream is split now."""
        return self.splits.get(self.plan.blocks[-1].stream)

    def stand_in(self) -> ModelStandIn:
        """The model, with blocks and children that split and gather the tokens."""
        parts: Parts = {"_gradient_checkpointing_func": self._checkpointed, **self.adjusted}
        present = [blocks for blocks in self.plan.blocks if blocks.of(self.model)]
        number = 0
        for blocks in present:
            modules, shared = blocks.of(self.model), _ListState(self, blocks)
            gathers = blocks.gathers or (not self.gather and blocks is present[-1])
            parts[blocks.name] = []
            for index, module in enumerate(modules):
                is_sparse = not blocks.whole and (self.layers is None or number in self.layers)
                is_last = gathers and index == len(modules) - 1
                parts[blocks.name].append(_Block(module, shared, is_sparse, is_last))
                number += 0 if blocks.whole else 1
        for name in dict.fromkeys([*self.gather, *self.plan.per_token]):
            if name:
                parts[name.removesuffix(".*")] = self._child(name)
        return ModelStandIn(self.model, parts)

    def split_stream(self, blocks: Blocks, x: Tensor) -> Tensor:
        """This rank's part of all tokens `x`, as a copy, since a view would keep them alive."""
        split = Split(self.tokens or x.shape[1], self.parallel, self.plan.text_first)
        if self.grid is not None and math.prod(self.grid) != split.tokens:
            raise ValueError(
                f"a pattern needs tokens that fill one grid, but there are {split.tokens} and the "
                f"grid is {self.grid}: the model has joined further frames or images to it"
            )
        for name, tensor, axis in () if blocks.gathers else self.cut_inputs:
            if tensor.shape[axis] != x.shape[1]:
                raise ValueError(
                    f"{name} must have 1 entry along dim {axis % tensor.dim()}, or {x.shape[1]}: "
                    f"one for each token, got shape {tuple(tensor.shape)}"
                )
        self.splits[blocks.stream] = split
        if self.parallel is None:
            return x
        return split.own(x).clone(memory_format=torch.contiguous_format)

    def _own_input(self, name: str, value: Any, shape: str) -> Any:
        """Cut before the tokens are counted, so its length is checked when they are."""
        parts = {}
        for path, (tensor, axis) in per_token.with_token_axis(value, shape).items():
            self.cut_inputs.append((name, tensor, axis))
            tokens = min(self.tokens or tensor.shape[axis], tensor.shape[axis])
            parts[path] = Split(tokens, self.parallel, self.plan.text_first).own(tensor, axis)
        return nested.replaced(value, parts)

    def _child(self, name: str) -> Any:
        def stand_in(module: nn.Module) -> _Child:
            return _Child(module, self, self.plan.per_token.get(name, {}), name in self.gather)

        child = getattr(self.model, name.removesuffix(".*"))
        if not name.endswith(".*"):
            return stand_in(child)
        if isinstance(child, nn.ModuleDict):
            return {key: stand_in(module) for key, module in child.items()}
        return [stand_in(module) for module in child]

    def _checkpointed(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoint: Any = self.model._gradient_checkpointing_func
        if isinstance(block, _Block):
            return block.run(args, kwargs, checkpoint)
        return checkpoint(block, *args, **kwargs)


class _ListState:
    """What the blocks of one list share, so that it is made and saved for backward once."""

    def __init__(self, run: Run, blocks: Blocks) -> None:
        self.run, self.blocks = run, blocks
        self.parts: dict[str, tuple[Tensor, Tensor]] = {}  # an argument, and this rank's part of it
        self.tables: tuple[Any, Any] | None = None

    def own_part(self, name: str, value: Any, split: Split) -> Any:
        described = self.blocks.per_token[name]
        if not isinstance(value, Tensor):
            return per_token.own_part(value, described, split)
        if name not in self.parts or self.parts[name][0] is not value:
            self.parts[name] = value, per_token.own_part(value, described, split)
        return self.parts[name][1]

    def carrier(
        self, block: nn.Module, named: Inputs, value: Any, split: Split, is_sparse: bool
    ) -> Carrier:
        blocks, run = self.blocks, self.run
        if self.tables is None:  # a model gives all blocks of a list the same tables
            rope = fused.rope_of(blocks, getattr(block, blocks.attention[0]), named, value, split)
            self.tables = per_token.own_part(value, blocks.rope, split), rope
        pattern, grid = (run.pattern, run.grid) if is_sparse else (None, None)
        own = value if blocks.rope is None else self.tables[0]
        return Carrier(blocks, split, own, run.key, rope=self.tables[1], pattern=pattern, grid=grid)


class _Block(StandIn):
    """Calls a block on this rank's tokens, and tells its attention about the others."""

    def __init__(
        self, module: nn.Module, shared: _ListState, is_sparse: bool, gathers: bool
    ) -> None:
        super().__init__(module, {})
        self._shared, self._is_sparse, self._gathers = shared, is_sparse, gathers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs, None)

    def run(
        self, args: tuple[Any, ...], kwargs: Inputs, checkpoint: Callable[..., Any] | None
    ) -> Any:
        """Splitting and gathering stay outside the `checkpoint`, which then saves only a shard."""
        module, run, blocks = self._original, self._shared.run, self._shared.blocks
        inner = blocks.inner(module)
        given = Arguments(inner, args, kwargs)
        if blocks.stream not in run.splits:
            given.named[blocks.stream] = run.split_stream(blocks, given.named[blocks.stream])
        split = run.splits[blocks.stream]
        self._change(given.named, inner, split)
        if split.parallel is not None:
            for hooked in (module,) if inner is module else (module, inner):
                hooks.decide_together(hooked, split.mean, split.parallel.group_name)
        if checkpoint is None:
            output = module(*given.args, **given.kwargs)
        else:
            bound = functools.partial(module, **given.kwargs) if given.kwargs else module
            output = checkpoint(bound, *given.args)
        if not self._gathers:
            return output
        del run.splits[blocks.stream]
        if isinstance(output, Tensor):
            return split.gather(output)
        return split.gather(output[0]), *output[1:]

    def _change(self, named: Inputs, block: nn.Module, split: Split) -> None:
        """Cut the arguments with an entry for each token, and put the carriers in."""
        blocks = self._shared.blocks
        for name in blocks.per_token:
            if name in named:
                named[name] = self._shared.own_part(name, named[name], split)
        if blocks.whole:
            split = Split(named[blocks.stream].shape[1], None, True)
        name, _, entry = blocks.carrier.partition(".")
        value = (named.get(name) or {}).get(entry) if entry else named.get(name)
        carrier = self._shared.carrier(block, named, value, split, self._is_sparse)
        named[name] = {**(named.get(name) or {}), entry: carrier} if entry else carrier
        for name in blocks.readers.values():
            named[name] = Carrier(blocks, split, named.get(name), carrier.key, reads=True)


class _Child(StandIn):
    """Calls a child that runs after the blocks, and may gather its result."""

    def __init__(
        self, module: nn.Module, run: Run, described: Mapping[str, PerToken], gathers: bool
    ) -> None:
        super().__init__(module, {})
        self._run, self._described, self._gathers = run, described, gathers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        split = self._run.split
        if split is None:  # the model has skipped all its blocks
            return self._original(*args, **kwargs)
        if self._described:
            given = Arguments(self._original, args, kwargs)
            for name, described in self._described.items():
                if name in given.named:
                    given.named[name] = per_token.own_part(given.named[name], described, split)
            args, kwargs = given.args, given.kwargs
        output = self._original(*args, **kwargs)
        return split.gather(output) if self._gathers else output
