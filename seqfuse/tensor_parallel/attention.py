"""A diffusers `Attention` with its heads, and so its weights, shared out among the ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.comm import collectives
from seqfuse.comm.agreement import agree_once
from seqfuse.comm.group import Group, existing_group, rank_and_size
from seqfuse.comm.plans.head_chunks import even_parts
from seqfuse.core import checks
from seqfuse.core.autocast import autocast
from seqfuse.lazy.context import LazyInitContext
from seqfuse.ops import api
from seqfuse.tensor_parallel import attention_checks
from seqfuse.tensor_parallel.linear_op import LinearPlan, linear
from seqfuse.tensor_parallel.sharded_parameters import Sharding, check_parameter, shard_in_place


class TensorParallelAttention(nn.Module):
    """Shards a diffusers `Attention` in place by heads, and keeps it as `module`.

    Inputs and the output are whole on every rank, and every gradient is complete on each. Heads
    need not divide by the ranks. The state holds this rank's shards, so load a checkpoint first.
    If this raises, `module` is as it was.

    Args:
        group: a process group, a 1-D DeviceMesh, or None for the world.
        chunks: the most pieces in which the all-reduce follows the output projection. None
            chooses, and 1 turns overlap off.
    """

    def __init__(self, module: nn.Module, group: Group = None, chunks: int | None = None) -> None:
        super().__init__()
        if chunks is not None:
            checks.positive_int("chunks", chunks)
        self._kinds = attention_checks.diffusers_classes()
        attention = attention_checks.supported(module, self._kinds)
        self.head_dim = attention_checks.head_size(attention)
        self.group_name, self.chunks = existing_group(group), chunks
        self.heads: int = attention.heads
        rank, ranks = rank_and_size(self.group_name)
        counts = even_parts(self.heads, ranks)
        self.first_head, self.sliced_heads = sum(counts[:rank]), counts[rank]

        sizes = tuple(count * self.head_dim for count in counts)
        rows, columns = Sharding(0, sizes, self.group_name), Sharding(1, sizes, self.group_name)
        inputs, out = (attention.to_q, attention.to_k, attention.to_v), attention.to_out[0]
        cuts: list[tuple[str, Tensor, tuple[int, ...], Sharding]] = []
        cuts.append(("to_out.0.weight", out.weight, (out.out_features, sum(sizes)), columns))
        for name, layer in zip(("to_q", "to_k", "to_v"), inputs, strict=True):
            cuts.append((f"{name}.weight", layer.weight, (sum(sizes), layer.in_features), rows))
            if layer.bias is not None:
                cuts.append((f"{name}.bias", layer.bias, (sum(sizes),), rows))
        for cut in cuts:
            check_parameter(*cut)
        for _, parameter, _, sharding in cuts:
            shard_in_place(parameter, sharding)
        for layer in inputs:
            layer.out_features = sizes[rank]
        out.in_features = attention.inner_dim = attention.inner_kv_dim = sizes[rank]
        attention.heads, attention.seqfuse_sharded = self.sliced_heads, True
        self.module = LazyInitContext.materialize(attention)
        self.training = attention.training

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **cross_attention_kwargs: object,
    ) -> Tensor:
        """`[B, N, C]` or `[B, C, H, W]` to the same layout.

        Args:
            encoder_hidden_states: `[B, L, cross_attention_dim]`; by default, self-attention.
            attention_mask: `[B or B·heads, 1 or N, L]`. Additive, or boolean with True to attend.
            cross_attention_kwargs: `temb`, for a spatial norm. Any other must be None.
        """
        module = attention_checks.supported(self.module, self._kinds)
        if not module.to_q.weight.is_meta:
            settings = {"heads": self.heads, "head size": self.head_dim, "chunks": self.chunks}
            agree_once(self, self.group_name, settings)
        x, context, temb = hidden_states, encoder_hidden_states, cross_attention_kwargs.get("temb")
        attention_checks.inputs(module, x, context, cross_attention_kwargs)
        if module.spatial_norm is not None:
            x = module.spatial_norm(x, temb)
        if x.dim() == 4:
            x = x.flatten(2).transpose(1, 2)
        keys = (x if context is None else context).shape[1]
        scores = x.shape[0], self.heads, x.shape[1], keys
        mask = attention_checks.mask(attention_mask, scores, x)
        if module.group_norm is not None:
            x = module.group_norm(x.transpose(1, 2)).transpose(1, 2)
        if context is not None and module.norm_cross is not None:
            context = module.norm_encoder_hidden_states(context)

        y = self._project_out(self._attend(x, context, mask).flatten(2))
        if hidden_states.dim() == 4:
            y = y.transpose(1, 2).unflatten(2, hidden_states.shape[2:])
        if module.residual_connection:
            y = y + hidden_states
        return y if module.rescale_output_factor == 1 else y / module.rescale_output_factor

    def _attend(self, x: Tensor, context: Tensor | None, mask: Tensor | None) -> Tensor:
        module, shape = self.module, (self.sliced_heads, self.head_dim)
        # Of the two stock processors, one ignores the norms and the other `scale`.
        legacy = type(module.processor) is self._kinds.legacy_processor
        norms = (None, None) if legacy else (module.norm_q, module.norm_k)
        learned = [{} if norm is None else dict(norm.named_parameters()) for norm in norms]
        x, context, mask, *weights = _shared(
            [autocast(x), autocast(context), mask, *learned[0].values(), *learned[1].values()],
            self.group_name,
        )
        context = x if context is None else context
        q = torch.unflatten(module.to_q(x), 2, shape)
        k = torch.unflatten(module.to_k(context), 2, shape)
        v = torch.unflatten(module.to_v(context), 2, shape)
        cut = len(learned[0])
        q = _normed(norms[0], dict(zip(learned[0], weights[:cut], strict=True)), q)
        k = _normed(norms[1], dict(zip(learned[1], weights[cut:], strict=True)), k)
        if mask is not None and mask.shape[1] == self.heads:
            mask = mask.narrow(1, self.first_head, self.sliced_heads)
        if self.sliced_heads == 0:  # an empty result that still leads to every reduction
            return (q + k.sum() + v.sum() + (0 if mask is None else mask.sum())).to(v.dtype)
        request = api.Request(
            scale=checks.constant(module.scale) if legacy else None,
            bias=mask,
            unfused="to_q, to_k, to_v and to_out are sharded",
        )
        return api.attend(q.to(v.dtype), k.to(v.dtype), v, request)[0]

    def _project_out(self, attended: Tensor) -> Tensor:
        layer, dropout = self.module.to_out
        weight, bias = autocast(layer.weight), autocast(layer.bias)
        alone = rank_and_size(self.group_name)[1] == 1
        if type(dropout) is nn.Dropout and not (dropout.training and dropout.p > 0):
            plan = (
                LinearPlan()
                if alone
                else LinearPlan("all_reduce", self.group_name, chunks=self.chunks)
            )
            return linear(attended, weight, bias, plan)
        partial = dropout(linear(attended, weight, None, LinearPlan()))
        y = collectives.ReduceForward.apply(partial, self.group_name)
        return y if bias is None else y + bias

    def extra_repr(self) -> str:
        return f"heads={self.sliced_heads} of {self.heads}"


def _normed(norm: nn.Module | None, parameters: dict[str, Tensor], x: Tensor) -> Tensor:
    return x if norm is None else torch.func.functional_call(norm, parameters, (x,))


def _shared(tensors: list[Any], group: str) -> list[Any]:
    """Replicated tensors, or None, that this rank's heads read. Backward sums over the ranks."""
    if torch.compiler.is_compiling():  # Inductor could order separate sums differently on each rank
        return collectives.reduce_backward(tensors, group)
    # Apart, so that B and W each run only their own.
    return [collectives.reduce_backward([tensor], group)[0] for tensor in tensors]
