"""Nested tensors, which `nn.TransformerEncoder` hands its layers in place of a padding mask."""

from collections.abc import Callable

import torch
from torch import Tensor

Result = tuple[Tensor, Tensor | None]


def through_padding(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor], Result],
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Result:
    """`attend(query, key, value, key_padding_mask)` on padded inputs.

    The output is nested again. The weights stay padded, with zeros.
    """
    queries, keys, values = ([len(sample) for sample in x.unbind()] for x in (query, key, value))
    if values != keys:
        raise AssertionError(f"value must have the lengths of key {keys}, got {values}")
    q = _padded(query)
    k = q if key is query else _padded(key)
    v = k if value is key else _padded(value)
    out, weights = attend(q, k, v, _beyond(keys, k))
    if weights is not None:
        rows = _beyond(queries, q)[..., None]
        weights = weights.masked_fill(rows if weights.dim() == 3 else rows[:, None], 0)
    samples = [sample[:length] for sample, length in zip(out, queries, strict=True)]
    return torch.nested.as_nested_tensor(samples), weights


def _padded(x: Tensor) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(x.unbind()), batch_first=True)


def _beyond(lengths: list[int], padded: Tensor) -> Tensor:
    places = torch.arange(padded.shape[1], device=padded.device)
    return places >= torch.tensor(lengths, device=padded.device)[:, None]
