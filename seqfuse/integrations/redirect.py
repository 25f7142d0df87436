"""Catches the calls of PyTorch's `scaled_dot_product_attention` that another library makes."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqfuse.core.torch_internals import never_compiled
from seqfuse.ops.scaled_dot_product import Attend, mapped

SDPA = F.scaled_dot_product_attention
MULTI_HEAD = F.multi_head_attention_forward


class SdpaCall(NamedTuple):
    """The arguments of one `scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def in_torch(self) -> Tensor:
        """The result as if the call had not been caught."""
        return SDPA(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)

    def through(self, attend: Attend) -> Tensor:
        """The result by `attend`."""
        return mapped(attend, *self)


class Redirect(TorchFunctionMode):
    """Within the block, `attention` answers each call.

    Enter it within each attention module. Around a whole model it would not be there when a
    checkpoint runs a block again.
    """

    def attention(self, call: SdpaCall) -> Tensor:
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            return self.attention(SdpaCall(*args, **kwargs))
        if func is MULTI_HEAD:
            return _multi_head(self.attention, args, kwargs)
        if func is Tensor.unflatten:  # Dynamo cannot trace the method from here
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)


@never_compiled
def _multi_head(
    attention: Callable[[SdpaCall], Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """The function behind `nn.MultiheadAttention`, with `attention` within it.

    A mode is off while it answers a call, so it would never see the calls that this one makes.
    """
    names = {
        **MULTI_HEAD.__globals__,
        "has_torch_function": lambda tensors: False,
        "scaled_dot_product_attention": lambda *arguments: attention(SdpaCall(*arguments)),
    }
    return FunctionType(MULTI_HEAD.__code__, names, None, MULTI_HEAD.__defaults__)(*args, **kwargs)
