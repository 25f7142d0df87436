"""The arguments that every rank holds whole: comparing them, and completing their gradients."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from seqfuse.comm.agreement import exchange_sizes
from seqfuse.comm.collectives import reduce_backward
from seqfuse.comm.group import rank_and_size
from seqfuse.integrations.diffusers.adapter import Inputs
from seqfuse.nn.lazy import really


def unchecked() -> Tensor:
    """The flag for `compared`. Were it a bool, setting it would compile the model a second time."""
    with torch.inference_mode(False), really():
        return torch.zeros((), dtype=torch.bool, device="cpu")


def compared(inputs: Inputs, checked: Tensor, group: str) -> Inputs:
    """`inputs`, unless the ranks hold different ones. Once `checked` is set, nothing is sent."""
    if not torch.compiler.is_compiling() and checked:
        return inputs
    tensors = _tensors(inputs, "")
    zero = _compare([t.detach() for t in tensors.values()], " ".join(tensors), checked, group)
    if not torch.compiler.is_compiling():
        return inputs
    # The model depends on the result, so the compiler cannot start another exchange first.
    first = next(iter(inputs))
    return {**inputs, first: inputs[first] + zero.to(inputs[first].dtype)}


def with_whole_gradients(inputs: Inputs, group: str) -> Inputs:
    """The same values. Backward averages their gradients over the ranks, in one exchange."""
    values = reduce_backward(list(inputs.values()), group, 1 / rank_and_size(group)[1])
    return dict(zip(inputs, values, strict=True))


def _tensors(value: object, name: str) -> dict[str, Tensor]:
    """The tensors and numbers within `value`, by a name such as `image_rotary_emb.0`."""
    if isinstance(value, Tensor):
        return {name: value}
    if isinstance(value, (int, float)):
        return {name: torch.tensor(value, dtype=torch.float64, device="cpu")}
    found: dict[str, Tensor] = {}
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            found.update(_tensors(item, f"{name}.{key}" if name else f"{key}"))
    return found


@torch.library.custom_op(
    "seqfuse::compare_inputs", mutates_args=("checked",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _compare(tensors: Sequence[Tensor], names: str, checked: Tensor, group: str) -> Tensor:
    if not checked:
        call = dict(sorted(zip(names.split(" "), map(_summary, tensors), strict=True)))
        try:
            exchange_sizes(group, (), call)
        except ValueError as error:
            raise ValueError(
                f"{error}. Every rank of the group must be given the same input: use one seed for "
                "all of them, or broadcast it"
            ) from None
        checked.fill_(True)
    return tensors[0].new_zeros(())


@_compare.register_fake
def _(tensors: Sequence[Tensor], names: str, checked: Tensor, group: str) -> Tensor:
    return tensors[0].new_zeros(())


def _summary(tensor: Tensor) -> str:
    if tensor.numel() <= 4:
        return f"{tensor.tolist()} in {tensor.dtype}"
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    digest = hashlib.blake2b(values.view(-1).view(torch.uint8).numpy().data, digest_size=8)
    return f"{list(tensor.shape)} in {tensor.dtype} with checksum {digest.hexdigest()}"
