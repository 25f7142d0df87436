"""The mask that a model gets: it looks like that of eager attention, and holds only a `Rule`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from seqfuse.integrations.transformers.plan import Plan
from seqfuse.integrations.transformers.recognition import MaskFunction, recognise
from seqfuse.integrations.transformers.rule import OPEN, Rule

# What may be asked of a mask without building it, by the name of the method or attribute.
# The last rows are what checkpointing and `torch.compile` ask of their inputs.
_DESCRIPTIONS = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "layout", "is_floating_point"}
    | {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "requires_grad", "grad_fn"}
    | {"is_leaf", "grad", "stride", "storage_offset", "_base", "_version", "get_device"}
    | {"is_quantized", "is_mkldnn", "is_conj", "is_neg", "_is_view", "untyped_storage"}
)


class LazyMask(Tensor):
    """An additive mask `[B, 1, Lq, Lk]` whose entries are built only if something reads them.

    It is a tensor because transformers passes a prepared mask on only if it is one. A few models
    also compute with their mask, and every model is written to accept that of eager attention.

    Attributes:
        built: the entries, once they were read. The model may have changed them since.
        planned: the `Plan` that the first layer made, after the tensor that marked its packing.
    """

    rule: Rule
    built: Tensor | None
    planned: tuple[Tensor | None, Plan] | None

    @staticmethod
    def of(rule: Rule, shape: Sequence[int], like: Tensor) -> "LazyMask":
        """With the dtype and device of `like`."""
        # NaN, so that code which gets past `__torch_function__` cannot take it for a mask.
        mask = like.new_full((), torch.nan).expand(shape).as_subclass(LazyMask)
        mask.rule, mask.built, mask.planned = rule, None, None
        return mask

    def entries(self) -> Tensor:
        """The plain tensor: 0 where a query sees a key, and else the dtype's lowest value."""
        if self.built is None:
            self.built = _additive(self.rule, self.shape, self.dtype, self.device)
        return self.built

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(mask := args[0], LazyMask) and mask.built is None:
            if name in ("contiguous", "detach"):  # by `generate`, and by checkpointing
                return mask
            if name == "to":  # for a layer on another device, or in another precision
                like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if like.dtype == mask.dtype and like.device == mask.device:
                    return mask
                if like.is_floating_point():
                    return LazyMask.of(mask.rule.to(like.device), mask.shape, like)
        return func(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})


def _additive(rule: Rule, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    hidden = ~rule.dense(shape[2], shape[3], device)
    return torch.zeros(shape, dtype=dtype, device=device).masked_fill(
        hidden, torch.finfo(dtype).min
    )


def _plain(value: Any) -> Any:
    """An argument of a torch function, with its entries in place of each lazy mask."""
    if type(value) in (tuple, list):
        return type(value)([_plain(each) for each in value])
    if not isinstance(value, LazyMask):
        return value
    if value.built is None and not torch.compiler.is_compiling():
        warnings.warn(
            'under attn_implementation="seqfuse", the attention mask was read outside seqfuse, so '
            "it is built with an entry for each query and key. If this model has attention code "
            "of its own, seqfuse does not run in it: seqfuse.explain() shows what ran",
            stacklevel=1,
        )
    return value.entries()


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor | None:
    """The mask for one forward, as `AttentionMaskInterface` asks for it. It reads no tensor.

    Args:
        q_offset, kv_offset: the places in the whole sequence of the first query and the first key.
        mask_function: whether the query at one place sees the key at another, padding aside.
        attention_mask: `[B, tokens so far]`, False for padding.
        allow_is_bidirectional_skip: whether None may stand for a mask that hides nothing.
        use_vmap: whether the model added to `mask_function`, which then takes one pair at a time.
    """
    is_full = mask_function is masking_utils.bidirectional_mask_function
    if is_full and attention_mask is None and allow_is_bidirectional_skip:
        return None
    rule = recognise(mask_function, is_custom=use_vmap)
    if rule is not None:
        rule = _aligned(rule, q_offset + q_length - kv_offset, kv_length, device)
    if rule is None:
        pairs = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip
        rule = Rule(pairs=pairs)
    elif attention_mask is not None:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = real[:batch_size, kv_offset : kv_offset + kv_length]
        rule = rule._replace(real=real.bool().contiguous())
    like = torch.empty(0, dtype=dtype if dtype.is_floating_point else torch.float32, device=device)
    shape = batch_size, 1, q_length, kv_length
    if type(like) is not Tensor:  # a fake tensor, as in `torch.export`, cannot change its class
        return _additive(rule, shape, like.dtype, like.device)
    return LazyMask.of(rule, shape, like)


def _aligned(
    rule: Rule, filled: int | Tensor, keys: int, device: torch.device | str
) -> Rule | None:
    """`rule` for queries that end where the first `filled` keys do. None if it cannot say that."""
    if rule.left == OPEN and rule.right == OPEN:
        return rule
    if not isinstance(filled, Tensor):
        if filled == keys:
            return rule
        if not 0 < filled < keys:
            return None
        # As a number, it would make a compiled model compile again for each token.
        filled = torch.full((), filled, device=device)
    return rule._replace(filled=filled.reshape(())) if rule.right == 0 else None
