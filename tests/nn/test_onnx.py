"""A converted model, through the real exporter and ONNX's reference runtime."""

import pytest
import torch

from tests.support.traced_calls import CALLS, converted, inputs


@pytest.mark.parametrize("name", ["padded", pytest.param("function", marks=pytest.mark.slow)])
def test_an_exported_model_gives_the_same_numbers_on_other_shapes(name):
    from onnx.reference import ReferenceEvaluator

    model, other = converted(CALLS[name]), inputs(3, 7)
    free = dict.fromkeys([0, 1], torch.export.Dim.AUTO)
    program = torch.onnx.export(model, inputs(2, 5), dynamic_shapes=((free, free),), verbose=False)
    runtime = ReferenceEvaluator(program.model_proto)
    feed = dict(zip(runtime.input_names, (tensor.cpu().numpy() for tensor in other), strict=True))
    torch.testing.assert_close(torch.from_numpy(runtime.run(None, feed)[0]), model(*other).cpu())
