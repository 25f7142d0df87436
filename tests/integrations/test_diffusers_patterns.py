"""`set_pattern` against diffusers' own forward under a mask, and `restore`."""

import copy
import functools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import seqfuse
from seqfuse.integrations.diffusers import convert, parallelize, restore, set_pattern
from tests.integrations.models import assert_as_on_one_device, build, mixed_precision, results
from tests.support.ranks import on_ranks

VIDEO, IMAGE = (3, 3, 4), (9, 4)
# For each model: its grid, and whether its text comes first.
LAYOUTS = {
    "wan": (VIDEO, True),
    "vace": (VIDEO, True),
    "ltx: coordinates": (VIDEO, True),
    "cogvideox: rotary, mask": (VIDEO, True),
    "hunyuan": (VIDEO, False),
    "hunyuan15": (VIDEO, False),
    "mochi": (VIDEO, False),
    "cosmos": (VIDEO, True),
    "skyreels": (VIDEO, True),
    "flux": (IMAGE, True),
    "flux2": (IMAGE, True),
    "qwen": (IMAGE, True),
    "sd3": (IMAGE, False),
    "krea2": (IMAGE, True),
    "pixart": (IMAGE, True),
}


def masked(name, pattern, layers):
    """Within the block, the self-attention of these layers gets the pattern's mask."""
    (grid, text_first), sdpa, calls = LAYOUTS[name], F.scaled_dot_product_attention, []
    blocks, per_block = 4 if name == "vace" else 2, 2 if name == "mochi" else 1

    def attend(query, key, value, attn_mask=None, **options):
        text = key.shape[2] - math.prod(grid)
        if text >= 0 and query.shape[2] == key.shape[2]:
            calls.append(None)
            if layers is None or (len(calls) - 1) // per_block % blocks in layers:
                ends = (text, 0) if text_first else (0, text)
                seen = F.pad(pattern.mask(grid), ends * 2, value=True).to(query.device)
                attn_mask = seen if attn_mask is None else attn_mask & seen
        return sdpa(query, key, value, attn_mask, **options)

    return mock.patch("torch.nn.functional.scaled_dot_product_attention", attend)


def _sparse(name, layers, strategy):
    stock, inputs = build(name, VIDEO)
    model = copy.deepcopy(stock)
    if strategy is None:
        convert(model)
    else:
        parallelize(model, seqfuse.SequenceParallel(strategy=strategy))
    pattern = seqfuse.Neighborhood((1, 3, 3)[-len(LAYOUTS[name][0]) :])
    assert set_pattern(model, pattern, layers) is model
    model.enable_gradient_checkpointing()

    def then_dense(**arguments):
        """Checkpointing must recompute with the pattern of its own call."""
        output = model(**arguments)
        set_pattern(model, None)
        return output

    got = results(model, inputs, then_dense, average=strategy is not None)
    with masked(name, pattern, layers):
        assert_as_on_one_device(got, stock, inputs)
    with torch.no_grad():
        dense = stock(**inputs)[0]
        torch.testing.assert_close(model(**inputs)[0], dense)
    assert (got["output"] - dense).abs().max() > 1e-3


@pytest.mark.more(except_for=5)
@pytest.mark.parametrize("name", LAYOUTS)
def test_on_one_device(name):
    _sparse(name, None, None)


@pytest.mark.slow(except_for=6)
@pytest.mark.more(except_for=2)
@pytest.mark.parametrize("strategy", ["auto", "halo"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_some_layers_across_ranks(name, strategy):
    on_ranks(3, _sparse, name, [1], strategy)


def test_bad_patterns_change_nothing():
    model, inputs = build("wan")
    pattern = seqfuse.Neighborhood((1, 1, 3))
    with pytest.raises(TypeError, match="after convert or parallelize"):
        set_pattern(model, pattern)
    expected = set_pattern(convert(model), pattern)(**inputs)[0]
    for arguments, error, message in [
        (["sliding"], TypeError, "pattern must be None or one of"),
        ([None, 1], TypeError, "layers must be None or a list"),
        ([None, [True]], TypeError, "layers must be None or a list"),
        ([None, [2]], ValueError, "from 0 to 1, got 2"),
        ([None, [-1]], ValueError, "from 0 to 1, got -1"),
    ]:
        with pytest.raises(error, match=message):
            set_pattern(model, *arguments)
    assert torch.equal(convert(model)(**inputs)[0], expected)


def test_a_wrapper_around_forward_stays():
    model, inputs = build("wan")
    expected = -convert(model)(**inputs)[0]
    model.forward = lambda inner=model.forward, **arguments: -inner(**arguments)[0]
    assert torch.equal(set_pattern(model, None)(**inputs), expected)


@pytest.mark.parametrize("how", ["eager", "accelerate", "compiled"])
def test_a_forward_that_keeps_state_on_the_model_is_refused(how):
    model, inputs = build("wan")
    stock = type(model).forward

    @functools.wraps(stock)
    def counting(self, **arguments):
        self.steps = 1
        return stock(self, **arguments)

    with mock.patch.object(type(model), "forward", counting):
        if how == "accelerate":
            with mixed_precision() as accelerator:
                model = accelerator.prepare_model(model)
        convert(model)
        model = torch.compile(model, backend="eager") if how == "compiled" else model
        with pytest.raises(TypeError, match="keeps steps on the model"):
            model(**inputs)


def test_tokens_that_are_no_grid_are_refused():
    pattern = seqfuse.Neighborhood((3, 3))
    with pytest.raises(TypeError, match="not one grid"):
        set_pattern(convert(build("minimax")[0]), pattern)
    model, inputs = build("qwen: edit")
    with pytest.raises(ValueError, match="there are 24 and the grid is"):
        set_pattern(convert(model), pattern)(**inputs)
    model, inputs = build("flux")
    with pytest.raises(ValueError, match="img_ids that fill one grid"):
        set_pattern(convert(model), pattern)(**inputs | {"img_ids": inputs["img_ids"].flip(0)})


def _restored(name):
    model, inputs = build(name)

    def state():
        return [dict(vars(module)) for module in model.modules()]

    before, expected = state(), model(**inputs)[0]
    for change in (convert, parallelize, seqfuse.parallelize_attention):
        change(parallelize(model))(**inputs)
        assert restore(model) is model
        for old, new in zip(before, state(), strict=True):
            assert old.keys() == new.keys() and all(old[key] is new[key] for key in old)
        assert torch.equal(model(**inputs)[0], expected)

    set_pattern(parallelize(model), seqfuse.Sliding(0, torch.distributed.get_rank()))
    with pytest.raises(ValueError, match=r"disagree on their settings.*set_pattern"):
        model(**inputs)


@pytest.mark.parametrize("name", ["wan", "sd3: 3.5"])
def test_restore_leaves_no_trace(name):
    on_ranks(3, _restored, name)
