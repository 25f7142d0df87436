"""The route of a self-attention layer: fused, or its own processor with our attention within."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqfuse.comm.collectives import all_gather
from seqfuse.core import records
from seqfuse.integrations import forwards
from seqfuse.integrations.diffusers import attention_backend, fused, hooks
from seqfuse.integrations.diffusers.carrier import Carrier
from seqfuse.integrations.forwards import Arguments, Forward
from seqfuse.integrations.redirect import Redirect, SdpaCall
from seqfuse.ops import api

# Processors that attend over the tokens once, and after that to images that every rank holds.
IP_ADAPTERS = ("FluxIPAdapterAttnProcessor",)


@dataclass(frozen=True, eq=False)
class LayerRoute:
    name: str  # of the layer, within its model
    is_parallel: bool

    def call(
        self, module: Any, replaced: Forward | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        given = Arguments(module, args, kwargs)
        carried = [name for name, value in given.named.items() if isinstance(value, Carrier)]
        if not carried:
            if self.is_parallel:
                raise TypeError(
                    f"{self.name} was not told which tokens this rank holds: call the model's own "
                    "forward, with blocks that pass their arguments on, or restore the model"
                )
            return forwards.without_route(module, replaced, args, kwargs)
        carrier = given.named[carried[0]]
        given.named[carried[0]] = carrier.value
        reason: str | None = "the layer has had its forward replaced"
        if replaced is None:
            reason = fused.reason_to_call_processor(module, carrier, given.named, carried[0])
        if reason is None:
            return fused.attend(module, carrier, given.named)

        mode = _WithinProcessor(self, module.processor, carrier, given.named[fused.X], reason)
        is_native = mode.kernel == attention_backend.NATIVE
        native = (
            contextlib.nullcontext() if is_native else attention_backend.as_native(module.processor)
        )
        with native, mode:
            output = forwards.without_route(module, replaced, given.args, given.kwargs)
        flag = carrier.blocks.skip_flag
        if not mode.samples and not (flag is not None and given.named.get(flag)):
            raise mode.refusal("which finished without calling scaled_dot_product_attention")
        return _with_idle_parameters(module, output) if self.is_parallel else output


def _with_idle_parameters(layer: Any, output: Any) -> Any:
    """`output`, on which every parameter of the layer itself depends, if only with a factor of 0.

    One may act on some tokens alone, and DDP needs a gradient for it on every rank.
    """
    if isinstance(output, Tensor) and torch.is_grad_enabled():
        for parameter in layer.parameters(recurse=False):
            output = output + 0 * parameter.sum().to(output.dtype)
    return output


class _WithinProcessor(Redirect):
    """Makes the attention that a processor calls on this rank's tokens reach all tokens."""

    def __init__(
        self, route: LayerRoute, processor: Any, carrier: Carrier, x: Tensor, reason: str
    ) -> None:
        super().__init__()
        self.route, self.kind, self.carrier = route, type(processor), carrier
        self.batch, self.reason = x.shape[0], reason
        self.kernel, self.is_skipped = attention_backend.chosen(processor), hooks.skipping_scores()
        self.samples = 0  # that have been attended for so far; a processor may take one at a time

    def refusal(self, clause: str) -> TypeError:
        return TypeError(
            f"{self.route.name} has the attention processor {self.kind.__name__}, {clause}, so "
            "seqfuse cannot make it attend over all tokens. seqfuse.parallelize_attention keeps "
            "them whole on every rank"
        )

    def attention(self, call: SdpaCall) -> Tensor:
        carrier = self.carrier
        is_again = self.samples >= self.batch
        self.samples += call.query.shape[0]
        if self.is_skipped or (is_again and self.kind.__name__ in IP_ADAPTERS):
            return call.in_torch()
        if carrier.reads:
            return call.through(self._read) if carrier.split.parallel else call.in_torch()
        length = call.query.shape[-2]
        if is_again or length != call.key.shape[-2] or length < carrier.split.held:
            if carrier.split.parallel is None and carrier.pattern is None:
                return call.in_torch()
            raise self.refusal("which attends more than once, or to other keys than its queries")
        bias = None if call.attn_mask is None else self._whole_mask(call.attn_mask, length)
        return records.replaced(call, attn_mask=None).through(functools.partial(self._attend, bias))

    def _attend(
        self, bias: Tensor | None, q: Tensor, k: Tensor, v: Tensor, request: api.Request
    ) -> Tensor:
        carrier, split = self.carrier, self.carrier.split
        request = records.replaced(request, bias=bias, unfused=self.reason)
        request = carrier.sharded(request, q.shape[1] - split.held)
        request = attention_backend.on_kernel(request, self.kernel, carrier)
        q, k, v = (split.without_filler(tensor) for tensor in (q, k, v))
        return split.with_filler(api.attend(q, k, v, request)[0])

    def _whole_mask(self, mask: Tensor, length: int) -> Tensor:
        """The mask over all tokens, from the one that came with `length` of them."""
        split = self.carrier.split
        whole, mask = length - split.held + split.tokens, mask[(None,) * (4 - mask.dim())]
        if self.carrier.blocks.square_mask:  # what the masked queries get is never read
            mask = mask.diagonal(dim1=2, dim2=3)[:, :, None]
        if mask.shape[3] == whole + length:  # `prepare_attention_mask` pads one of another length
            mask = mask[..., :whole]
        elif mask.shape[2] == 1 and mask.shape[3] == length:
            mask = split.gather(mask, 3)
        if any(size != 1 and size != whole for size in mask.shape[2:]):
            raise self.refusal("which makes a mask over pairs of this rank's tokens")
        return mask

    def _read(self, q: Tensor, k: Tensor, v: Tensor, request: api.Request) -> Tensor:
        """Attend from whole queries: to each rank's keys, and then merged by the log-sum-exp."""
        split = self.carrier.split
        assert split.parallel is not None
        if request.bias is not None or request.causal:
            raise self.refusal("which masks the video's keys")
        request = records.replaced(request, return_lse=True, unfused=self.reason)
        out, lse = api.attend(q, split.without_filler(k), split.without_filler(v), request)
        own = torch.cat([out.to(lse.dtype), lse[..., None]], -1)[None]
        parts = all_gather(own, 0, [1] * len(split.sizes), split.parallel.group_name)
        return (parts[..., :-1] * parts[..., -1:].softmax(0)).sum(0).to(out.dtype)
