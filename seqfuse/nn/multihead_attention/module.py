"""`torch.nn.MultiheadAttention` on our kernels, and across sequence shards."""

from typing import NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqfuse.comm.agreement import raising_together
from seqfuse.comm.dtensor import DTensorLayout
from seqfuse.comm.group import SequenceParallel, rank_and_size
from seqfuse.comm.joining import learning
from seqfuse.core import checks
from seqfuse.core.modules import reason_to_call, refuse_dtensor_parameters
from seqfuse.core.records import replaced
from seqfuse.core.tensors import Device, is_dtensor, is_ordinary
from seqfuse.nn.multihead_attention import input_checks, shard_lengths
from seqfuse.nn.multihead_attention.input_checks import Inputs
from seqfuse.nn.multihead_attention.masks import as_bias
from seqfuse.nn.multihead_attention.nested import Result, through_padding
from seqfuse.nn.multihead_attention.shard_lengths import Lengths
from seqfuse.nn.multihead_attention.weights import attention_with_weights, causal_mask
from seqfuse.ops import api, portable
from seqfuse.ops.explanation import reported

WEIGHTS_REASON = "need_weights=True builds every weight in plain torch ops"


class MultiheadAttention(nn.MultiheadAttention):
    """torch's module, with its arguments, initial weights and state.

    Only `need_weights=False` runs the kernels: the default call builds every weight in torch ops.

    Args:
        parallel: query, key and value are this rank's shards of their sequence axis. The masks
            still describe the whole sequence, and the weights are this rank's rows over all keys.

    Example:
        >>> layer, x = MultiheadAttention(64, 4, batch_first=True), torch.randn(2, 10, 64)
        >>> layer(x, x, x, need_weights=False)[0].shape
        torch.Size([2, 10, 64])
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        parallel: SequenceParallel | None = None,
    ) -> None:
        input_checks.parallel(parallel)
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim,
            batch_first, device, dtype,
        )  # fmt: skip
        self.parallel = parallel
        self.register_forward_pre_hook(no_fast_path)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Result:
        """The output, shaped like `query`, and the weights or None.

        Args:
            query: `[L, N, embed_dim]`; `[N, L, embed_dim]` with `batch_first`; or `[L, embed_dim]`.
            key, value: the same, with length S and widths `kdim` and `vdim`.
            key_padding_mask: `[N, S]`, or `[S]` when unbatched. Boolean (True blocks) or additive.
            attn_mask: likewise, `[L, S]` or `[N·num_heads, L, S]`.
            average_attn_weights: return `[N, L, S]` in place of `[N, num_heads, L, S]`.
            is_causal: says that `attn_mask` is the causal mask. Alone, it stands for that mask.
        """
        call = Arguments(
            attn_mask, key_padding_mask, bool(need_weights), bool(is_causal), self.parallel
        )
        inputs = query, key, value
        if all(isinstance(x, Tensor) and x.is_nested for x in inputs):
            out, weights = _attend_nested(self, inputs, call)
        elif is_dtensor(query):
            out, weights = _attend_dtensors(self, inputs, call)
        else:
            out, weights = _attend(self, inputs, call)
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        return out, weights

    def extra_repr(self) -> str:
        return "" if self.parallel is None else f"parallel={self.parallel}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "seqfuse.nn.MultiheadAttention does not support TorchScript: use torch.compile or "
            "torch.export"
        )


def no_fast_path(module: nn.Module, arguments: tuple[object, ...]) -> None:
    """A hook that only has to exist.

    In inference `nn.TransformerEncoderLayer` reads the weights and never calls its attention,
    unless a child has a hook. Each shard would then attend to itself alone.
    """


class Arguments(NamedTuple):
    attn_mask: Tensor | None
    padding: Tensor | None
    need_weights: bool
    causal: bool
    parallel: SequenceParallel | None


class InProjection(NamedTuple):
    """The weights and the bias of the QKV projection.

    Read once per call: a parametrization computes these on each access, and peft swaps them.
    """

    weights: tuple[Tensor, ...]  # one packed weight, or three
    bias: Tensor | None

    @staticmethod
    def of(module: nn.MultiheadAttention) -> "InProjection":
        packed: Tensor | None = module.in_proj_weight
        if packed is not None:
            return InProjection((packed,), module.in_proj_bias)
        weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        return InProjection(weights, module.in_proj_bias)

    def apply(self, inputs: Inputs) -> tuple[Tensor, ...]:
        """q, k and v, with one matmul for the inputs that are one tensor."""
        query, key, value = inputs
        weights, bias = self.weights, self.bias
        if len(weights) == 1 and query is key and key is value:
            return F.linear(query, weights[0], bias).chunk(3, -1)
        if len(weights) == 1 and key is value:
            rows = [query.shape[-1], 2 * query.shape[-1]]
            q_weight, kv_weight = weights[0].split(rows)
            q_bias, kv_bias = (None, None) if bias is None else bias.split(rows)
            k, v = F.linear(key, kv_weight, kv_bias).chunk(2, -1)
            return F.linear(query, q_weight, q_bias), k, v
        weights = weights[0].chunk(3) if len(weights) == 1 else weights
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return tuple(F.linear(inputs[i], weights[i], biases[i]) for i in range(3))


def _attend(module: MultiheadAttention, inputs: Inputs, call: Arguments) -> Result:
    """`forward` on dense tensors, with the weights of every head."""
    query, key, _ = inputs
    parallel, heads = call.parallel, module.num_heads
    with raising_together(api.Request(parallel=parallel).peers):
        projection = InProjection.of(module)
        call, dropout_p = _checked(module, inputs, call, projection)
        bias_kv = module.bias_k, module.bias_v
    batched = query.dim() == 3
    sequence_first = batched and not module.batch_first
    appended = (bias_kv[0] is not None) + bool(module.add_zero_attn)
    unfused = _unfused_reason(module, inputs, call, projection)
    fused = unfused is None

    def by_sample(x: Tensor) -> Tensor:
        return x.transpose(0, 1) if sequence_first else x if batched else x[None]

    def as_given(x: Tensor) -> Tensor:
        return x.transpose(0, 1) if sequence_first else x if batched else x.squeeze(0)

    # The kernels' causal rule hides appended keys. So does torch's, but only where it drops the
    # mask; on its other paths every query sees them.
    spelled_out = call.need_weights or (call.causal and appended > 0 and call.padding is not None)
    x = by_sample(query)
    agreed = {
        "need_weights": call.need_weights,
        "is_causal": call.causal,
        "appended_keys": appended,
        "dropout": dropout_p > 0,
        "fused_projections": fused,
    }
    if parallel is not None and not torch.compiler.is_compiling():
        masks = call.attn_mask, call.padding
        learns = learning([*inputs, *masks, *module.parameters()])
        settings = {**agreed, "dropout": dropout_p, **parallel.settings}
        shards: Lengths | None = shard_lengths.agree(
            x, by_sample(key), masks, heads, batched, settings, parallel.group_name, learns
        )
    else:
        shards = _shards(module, x, by_sample(key), call, batched, spelled_out, agreed)
    attn_mask, rows = call.attn_mask, None
    if spelled_out:
        assert shards is not None
        attn_mask, rows = _spell_out(call, x, shards, parallel)
    bias = as_bias(attn_mask, call.padding, x.shape[0], heads, appended)
    request = api.Request(
        causal=call.causal and not spelled_out,
        bias=bias,
        dropout_p=dropout_p,
        parallel=parallel,
        unfused=unfused,
    )
    exchanged = parallel is not None and not torch.compiler.is_compiling()
    # Otherwise the op makes an exchange of its own, which also tells who will join backward.
    if exchanged and shards and shards.alike and shards.queries == shards.keys and not appended:
        request = replaced(request, shard_sizes=shards.queries)

    if fused:
        out_layer = module.out_proj.weight, module.out_proj.bias
        y = api.attend_block(x, (projection.weights[0], projection.bias), out_layer, heads, request)
        return as_given(y).contiguous(), None

    q, k, v = (by_sample(t) for t in projection.apply(inputs))
    gathers = parallel is not None and call.need_weights
    if gathers:
        assert parallel is not None and shards is not None
        q, k, v = shard_lengths.gather_keys(q, k, v, shards, parallel.group_name)
    if appended:
        holder = None if gathers else parallel
        k, v = (
            _append(t, row, module.add_zero_attn, holder)
            for t, row in zip((k, v), bias_kv, strict=True)
        )
    q, k, v = (torch.unflatten(t, -1, (heads, module.head_dim)) for t in (q, k, v))
    if call.need_weights:
        q = reported(q, "gather" if gathers else None, WEIGHTS_REASON)
        out, weights = attention_with_weights(q, k, v, bias, dropout_p, rows)
        weights = weights if batched else weights.squeeze(0)
    else:
        out, weights = portable.attend(q, k, v, request), None
    return module.out_proj(as_given(out).contiguous().flatten(-2)), weights


def _unfused_reason(
    module: MultiheadAttention, inputs: Inputs, call: Arguments, projection: InProjection
) -> str | None:
    """Why the projections must run apart from attention, or None if one op can run all."""
    query, key, value = inputs
    if call.need_weights:
        return WEIGHTS_REASON
    if query is not key or key is not value or len(projection.weights) > 1:
        return "query, key and value are not one tensor under one in_proj_weight"
    if module.bias_k is not None or module.add_zero_attn:
        return "add_bias_kv or add_zero_attn appends keys"
    if not is_ordinary(projection.weights[0]):
        return "in_proj_weight is not a plain tensor"
    if reason := reason_to_call(module.out_proj):
        return f"out_proj {reason}"
    return "it is being traced" if call.parallel is None and portable.is_wanted() else None


def _checked(
    module: MultiheadAttention, inputs: Inputs, call: Arguments, projection: InProjection
) -> tuple[Arguments, float]:
    """The call with either `attn_mask` or `causal`, and the dropout probability."""
    query = inputs[0]
    input_checks.parallel(call.parallel)
    input_checks.inputs(module, inputs, projection.weights[0])
    input_checks.mask("attn_mask", call.attn_mask, (2, 3), query)
    input_checks.mask("key_padding_mask", call.padding, (query.dim() - 1,), query)
    if call.causal and call.attn_mask is not None:  # torch trusts the hint on one path only
        trusted = call.padding is None and not call.need_weights
        call = replaced(call, attn_mask=None) if trusted else replaced(call, causal=False)
    return call, checks.number("dropout", module.dropout, 0, 1) if module.training else 0.0


def _shards(
    module: MultiheadAttention,
    query: Tensor,
    key: Tensor,
    call: Arguments,
    batched: bool,
    needed: bool,
    agreed: dict[str, int],
) -> Lengths | None:
    """Every rank's lengths, with the masks checked against them: on one device, or compiled."""
    masks, heads = (call.attn_mask, call.padding), module.num_heads
    if call.parallel is None:
        scores = query.shape[0], heads, query.shape[1], key.shape[1]
        input_checks.mask_shapes(*masks, scores, batched)
        return Lengths([query.shape[1]], [key.shape[1]], key.shape[1])
    if needed:
        group = call.parallel.group_name
        return shard_lengths.agree_in_graph(query, key, masks, heads, batched, agreed, group)
    # Compiled, the attention op exchanges the lengths itself, and checks the bias against them.
    if call.attn_mask is not None:
        queries, keys = call.attn_mask.shape[-2:]
        input_checks.mask_shapes(*masks, (query.shape[0], heads, queries, keys), batched)
    elif call.padding is not None:
        scores = query.shape[0], heads, 0, call.padding.shape[-1]
        input_checks.mask_shapes(*masks, scores, batched)
    return None


def _spell_out(
    call: Arguments, query: Tensor, shards: Lengths, parallel: SequenceParallel | None
) -> tuple[Tensor | None, Tensor | None]:
    """`attn_mask`, built if the call is causal, and the rows that it was cut to, if any."""
    mask, device = call.attn_mask, query.device
    if parallel is None or not call.need_weights:
        if call.causal:
            mask = causal_mask(torch.arange(sum(shards.queries), device=device), shards.all_keys)
        return mask, None
    first = sum(shards.queries[: rank_and_size(parallel.group_name)[0]])
    rows = torch.arange(query.shape[1], device=device) + first
    if call.causal:
        return causal_mask(rows, shards.all_keys), rows
    return None if mask is None else mask.index_select(-2, rows), rows


def _append(
    x: Tensor, learned: Tensor | None, zero: bool, parallel: SequenceParallel | None
) -> Tensor:
    """k or v `[N, S, E]` with the learned row and the zero row. Among shards, the last gets them.

    The other ranks append an empty slice, so that the learned row has a gradient there too.
    """
    rank, ranks = (0, 1) if parallel is None else rank_and_size(parallel.group_name)
    count = 1 if rank == ranks - 1 else 0
    parts = [x]
    if learned is not None:
        parts.append(learned[:, :count].to(x.dtype).expand(x.shape[0], -1, -1))
    if zero:
        parts.append(x.new_zeros(x.shape[0], count, x.shape[2]))
    return torch.cat(parts, 1)


def _attend_nested(module: MultiheadAttention, inputs: Inputs, call: Arguments) -> Result:
    masked = call.attn_mask is not None or call.padding is not None
    strided = all(x.layout == torch.strided for x in inputs)
    if masked or not strided or not module.batch_first or call.parallel is not None:
        with raising_together(api.Request(parallel=call.parallel).peers):
            raise AssertionError(
                "a nested query needs the strided layout and batch_first=True, and takes neither "
                "a mask nor parallel: pad it, and pass key_padding_mask"
            )

    def attend(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Result:
        return _attend(module, (query, key, value), replaced(call, padding=padding))

    return through_padding(attend, *inputs)


def _attend_dtensors(module: MultiheadAttention, inputs: Inputs, call: Arguments) -> Result:
    refuse_dtensor_parameters(module)
    input_checks.parallel(call.parallel)
    query, key, value = inputs
    batched = query.dim() == 3
    dims = (None, 0) if not batched else (0, 1) if module.batch_first else (1, 0)
    layout = DTensorLayout.of("query", query, dims)
    q = layout.local("query", query)
    k = q if key is query else layout.local("key", key)
    v = k if value is key else layout.local("value", value)
    out, weights = _attend(
        module, (q, k, v), replaced(call, parallel=layout.sharding(call.parallel)[0])
    )
    if weights is not None:
        weights = layout.wrap(weights.contiguous(), (0, 2) if batched else (None, 1))
    return layout.wrap(out), weights
