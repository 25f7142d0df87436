"""The arguments that every rank holds whole: keeping them equal, and completing their gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse.comm.agreement import exchange_sizes
from seqfuse.comm.collectives import reduce_backward
from seqfuse.comm.group import SequenceParallel, existing_group, rank_and_size, ulysses_degree
from seqfuse.integrations import nested
from seqfuse.integrations.packing import fingerprint, from_first_rank, pack, unpack
from seqfuse.layout.cache import capturing
from seqfuse.lazy.context import really
from seqfuse.ops import attention_checks

Inputs = dict[str, Any]  # the arguments of a model's forward, by name

MODES = ("check", "broadcast", "trust")

# What counts as rounding, relative to a value: a few steps of its dtype, and no less than a long
# float32 sum moves by when it is added up in another order.
ROUNDING_STEPS, LEAST_ROUNDING = 4, 2**-14

SAME_INPUT = "Every rank of the group must be given the same input: use one seed for all of them"


def checked_settings(parallel: SequenceParallel | None, mode: str) -> SequenceParallel:
    """Check the arguments `parallel` and `inputs` of a function that shares a model out."""
    attention_checks.parallel_type(parallel)
    parallel = parallel or SequenceParallel()
    if parallel.dim != 1:
        raise ValueError(
            "the model's token axis is known: leave parallel.dim at its default of 1, "
            f"got {parallel.dim}"
        )
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"inputs must be one of {MODES}, got {mode!r}")
    ulysses_degree(parallel.strategy, rank_and_size(existing_group(parallel.group))[1])
    return parallel


def agreed(
    inputs: Inputs, mode: str, checked: Tensor, parallel: SequenceParallel, more: str = ""
) -> Inputs:
    """The inputs that all ranks go on with. Backward averages their gradients over the ranks.

    `more` describes further settings that the ranks must share.
    """
    group = parallel.group_name
    if mode == "check":
        inputs = compared(inputs, checked, group, _settings(inputs, mode, parallel) + more)
    elif mode == "broadcast":
        inputs = broadcast(inputs, group, _settings(inputs, mode, parallel) + more)
    return with_whole_gradients(inputs, group)


def _settings(inputs: Inputs, mode: str, parallel: SequenceParallel) -> str:
    """The settings that the ranks must share, besides the inputs.

    The layers are told their sizes, so they compare nothing themselves.
    """
    kind = _first_tensor(inputs)[1].device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return (
        f"(inputs={mode}, strategy={parallel.strategy}, chunks={parallel.chunks}, "
        f"autocast={autocast})"
    )


def unchecked() -> Tensor:
    """A new flag that tells `compared` that the inputs have not been compared yet.

    It is a tensor, since setting a bool would compile the model a second time.
    """
    with torch.inference_mode(False), really():
        return torch.zeros((), dtype=torch.bool, device="cpu")


def compared(inputs: Inputs, checked: Tensor, group: str, settings: str) -> Inputs:
    """Return `inputs`, or raise if the ranks hold different ones or other `settings`.

    Until a call has passed and so set `checked`, every bit counts. After that, rounding does not.
    """
    leaves = nested.leaves(inputs)
    tensors = [_as_tensor(leaf) for leaf in leaves.values()]
    zero = _compare(tensors, " ".join(leaves), checked, group, settings)
    if not torch.compiler.is_compiling():
        return inputs
    # The model depends on the result, so the compiler cannot start another exchange first.
    name, first = _first_tensor(inputs)
    return nested.replaced(inputs, {name: first + zero.to(first.dtype)})


def broadcast(inputs: Inputs, group: str, settings: str) -> Inputs:
    """`inputs` with copies of the first rank's tensors. Their gradients go to this rank's own."""
    leaves = nested.leaves(inputs)
    own = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}
    numbers = [name for name in leaves if name not in own]
    tensors = [_as_tensor(leaves[name]) for name in (*own, *numbers)]
    firsts = _broadcast(tensors, " ".join([*own, *numbers]), len(own), group, settings)
    replacements = {
        name: _InPlaceOf.apply(tensor, first) if tensor.requires_grad else first
        for (name, tensor), first in zip(own.items(), firsts, strict=True)
    }
    return nested.replaced(inputs, replacements)


def with_whole_gradients(inputs: Inputs, group: str) -> Inputs:
    """The same values. Backward averages their gradients over the ranks, in one exchange."""
    if not torch.is_grad_enabled():
        return inputs
    leaves = nested.leaves(inputs)
    names = sorted(
        n for n, leaf in leaves.items() if isinstance(leaf, Tensor) and leaf.requires_grad
    )
    values = reduce_backward([leaves[n] for n in names], group, 1 / rank_and_size(group)[1])
    return nested.replaced(inputs, dict(zip(names, values, strict=True)))


def _first_tensor(inputs: Inputs) -> tuple[str, Tensor]:
    """The first tensor among the arguments, such as the latents, and its name."""
    tensors = [item for item in nested.leaves(inputs).items() if isinstance(item[1], Tensor)]
    if not tensors:
        raise TypeError(f"the model must be given a tensor, got none among {tuple(inputs)}")
    return tensors[0]


class _InPlaceOf(torch.autograd.Function):
    """The values of `other`, whose gradient goes to `own`."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, other: Tensor) -> Tensor:
        return other.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _as_tensor(leaf: Tensor | float) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf.detach()
    return torch.tensor(leaf, dtype=torch.float64, device="cpu")


@torch.library.custom_op(
    "seqfuse::compare_inputs", mutates_args=("checked",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _compare(
    tensors: Sequence[Tensor], names: str, checked: Tensor, group: str, settings: str = ""
) -> Tensor:
    if not capturing():  # a CUDA graph cannot hold the host's part
        named = _sorted(names, tensors)
        packed = pack(list(named.values()))
        layout = {name: _layout(tensor) for name, tensor in named.items()}
        if len(set(_agree(group, settings, layout, fingerprint(packed)))) > 1:
            _look_closer(named, from_first_rank(packed, group), not checked, group)
        if not checked:
            checked.fill_(True)
    return tensors[0].new_zeros(())


@_compare.register_fake
def _(
    tensors: Sequence[Tensor], names: str, checked: Tensor, group: str, settings: str = ""
) -> Tensor:
    return tensors[0].new_zeros(())


@torch.library.custom_op(
    "seqfuse::broadcast_inputs", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _broadcast(
    tensors: Sequence[Tensor], names: str, count: int, group: str, settings: str
) -> list[Tensor]:
    """The first rank's copies of the first `count` tensors.

    The rest hold numbers, which may steer Python code and so must be equal.
    """
    order = names.split(" ")[:count]
    named = _sorted(names, tensors)
    sent = {name: tensor for name, tensor in named.items() if name in order}
    if not capturing():
        _agree(
            group, settings, {n: _layout(t) if n in sent else t.item() for n, t in named.items()}
        )
    like = list(sent.values())
    firsts = dict(zip(sent, unpack(from_first_rank(pack(like), group), like), strict=True))
    return [firsts[name].to(sent[name].device, copy=True) for name in order]


@_broadcast.register_fake
def _(tensors: Sequence[Tensor], names: str, count: int, group: str, settings: str) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[:count]]


def _sorted(names: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """The tensors by name, in one order on all ranks, however each has filled its dicts."""
    return dict(sorted(zip(names.split(" "), tensors, strict=True), key=lambda item: item[0]))


def _layout(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} in {tensor.dtype}"


def _agree(
    group: str, settings: str, layout: Mapping[str, object], value: int = 0
) -> tuple[int, ...]:
    """Every rank's `value`. Raises on all of them if their settings or layouts differ."""
    try:
        return exchange_sizes(group, (value,), {"their settings": settings, **layout})[0]
    except ValueError as error:
        if not str(error).startswith("ranks disagree") or "their settings" in str(error):
            raise
        raise ValueError(f"{error}. {SAME_INPUT}, and one batch") from None


def _look_closer(named: dict[str, Tensor], first_ranks: Tensor, exactly: bool, group: str) -> None:
    """Raises on every rank if one holds other values than the first, whose bytes all now have."""
    own = list(named.values())
    pairs = zip(own, unpack(first_ranks, own), strict=True)
    equal = [_matches(tensor.to(first.device), first, exactly) for tensor, first in pairs]
    place = equal.index(False) if False in equal else -1
    for rank, index in enumerate(exchange_sizes(group, (place,), {})[0]):
        if index >= 0:
            how = "" if exactly else ", by more than rounding"
            raise ValueError(
                f"ranks disagree on {list(named)[index]}: rank {rank} has other values than rank "
                f"0{how}. {SAME_INPUT} on every call, or choose inputs='broadcast'"
            )


def _matches(tensor: Tensor, first: Tensor, exactly: bool) -> bool:
    """Whether each element is the first rank's, or a rounding away from it.

    A value near zero may be a difference of usual ones, so it may move as far as those. The usual
    size is a median, which padding, outliers and the huge entries of a mask leave alone.
    """
    if not (first.is_floating_point() or first.is_complex()) or not first.numel():
        return torch.equal(tensor, first)
    share = max(ROUNDING_STEPS * torch.finfo(first.dtype).eps, LEAST_ROUNDING)
    if first.element_size() < 4:
        tensor, first = tensor.float(), first.float()
    same = (tensor == first) | (tensor.isnan() & first.isnan())
    if not exactly:
        sizes = first.abs().nan_to_num(0, 0)
        usual = sizes.where(sizes > 0, torch.nan).nanmedian().nan_to_num(0)
        same |= (tensor - first).abs() <= share * sizes.maximum(usual)
    return bool(same.all())
