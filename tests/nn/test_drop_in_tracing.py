"""The drop-in replacements under `torch.jit.trace`, ONNX export and lengths that depend on data."""

import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import seqfuse
from tests.support import DEVICE
from tests.support.traced_calls import CALLS, Calling, converted, inputs, padded


@pytest.mark.parametrize("name", CALLS)
def test_a_trace_is_saved_without_our_ops(name):
    model, file = converted(CALLS[name]), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, inputs(1, 5)), file)
    loaded, other = torch.jit.load(io.BytesIO(file.getvalue())), inputs(3, 7)
    assert "seqfuse::" not in str(loaded.inlined_graph)
    torch.testing.assert_close(loaded(*other), model(*other))


@pytest.mark.parametrize("name", ["self", "function"])
def test_the_onnx_exporter_is_given_none_of_our_ops(name):
    """It is `torch.export` under this flag, and then a translation of each op."""
    model, example = converted(CALLS[name]), inputs(2, 5)
    with mock.patch("torch.onnx.is_in_onnx_export", return_value=True):
        program = torch.export.export(model, example)
    assert "torch.ops.seqfuse" not in str(program.graph)
    torch.testing.assert_close(program.module()(*example), model(*example))


def kept_samples(attention, x, keep):
    return attention(x[keep], x[keep], x[keep], x[keep][:, :1, :, :4] > 0)


def kept_samples_on_shared_keys(attention, x, keep):
    return attention(x[keep], x[:1], x[:1])


def kept_tokens(attention, x, keep):
    x = x[:, :, keep]
    return attention(x, x, x, x[:, :, None, :, 0], is_causal=False)


@pytest.mark.parametrize("call", [kept_samples, kept_samples_on_shared_keys, kept_tokens])
def test_export_with_a_size_that_depends_on_data(call):
    x, order = torch.randn(4, 2, 4, 8, device=DEVICE), torch.arange(4, device=DEVICE)
    model = Calling(call, seqfuse.scaled_dot_product_attention)
    program = torch.export.export(model, (x, order < 2)).module()
    for count in (1, 3):
        expected = call(F.scaled_dot_product_attention, x, order < count)
        torch.testing.assert_close(program(x, order < count), expected)


@pytest.mark.parametrize("layer", ["multihead", "self"])
def test_export_of_a_layer_on_samples_that_depend_on_data(layer):
    if layer == "multihead":
        model = converted(lambda layer, x, padding, keep: padded(layer, x[keep], padding[keep]))
    else:
        windows = seqfuse.nn.SelfAttention(8, 2, window=(2,), device=DEVICE)
        model = Calling(lambda layer, x, padding, keep: layer(x[keep]), windows)
    example, order = inputs(4, 5), torch.arange(4, device=DEVICE)
    program = torch.export.export(model, (*example, order < 2)).module()
    torch.testing.assert_close(program(*example, order < 3), model(*example, order < 3))
