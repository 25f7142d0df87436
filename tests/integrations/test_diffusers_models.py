"""Every supported class against diffusers' own forward on one device."""

import copy
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.integrations.diffusers import convert, parallelize
from seqfuse.integrations.diffusers.models import PLANS
from tests.integrations.models import (
    assert_as_on_one_device,
    build,
    compare,
    results,
    with_lora,
    with_subclassed_processors,
)
from tests.integrations.zoo import ZOO
from tests.support.ranks import on_ranks

UNEVEN, EMPTY = (2, 2, 5), (2, 1, 2)  # on three ranks
VARIANTS = [
    "allegro: mask",
    "chroma: controlnet",
    "cogvideox: fused",
    "cogvideox: rotary, 1.5, mask",
    "cogvideox: rotary, learned",
    "cosmos: per frame, controlnet",
    "flux: controlnet, fused",
    "helios: history",
    "hunyuan: token replace",
    "latte: boolean mask per patch",
    "latte: mask, no bias",
    "latte: no temporal",
    "ltx: per token, coordinates",
    "ltx2: gated, mask",
    "ltx2: perturbed",
    "ltx2: split, per token, mask",
    "pixart: mask",
    "qwen: edit, controlnet",
    "sd3: 3.5, controlnet",
    "skyreels: forcing, causal",
    "vace: short",
    "wan: image, first and last, fused",
    "wan: image",
    "wan: one column",
    "wan: per token",
    "z image: controlnet",
    "z image: omni",
    "z image: two sizes",
]
EVERY = [*ZOO, *VARIANTS]


def grid_for(name, grid):
    """The nearest grid that the model takes."""
    if name.startswith("allegro"):
        return UNEVEN
    return (4, grid[1], 1 if grid == EMPTY else grid[2]) if "causal" in name else grid


@pytest.mark.parametrize("name", ZOO)
def test_outputs_and_gradients(name):
    on_ranks(3, compare, name)


@pytest.mark.more
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name):
    on_ranks(3, compare, name, grid_for(name, UNEVEN))


@pytest.mark.slow(except_for=6)
@pytest.mark.parametrize("name", EVERY)
def test_a_rank_without_tokens(name):
    on_ranks(3, compare, name, grid_for(name, EMPTY))


@pytest.mark.slow(except_for=10)
@pytest.mark.more(except_for=3)
@pytest.mark.parametrize("grid", [UNEVEN, EMPTY], ids=["uneven", "empty"])
@pytest.mark.parametrize("name", [name for name in EVERY if "fused" not in name])
def test_subclassed_processors(name, grid):
    on_ranks(3, compare, name, grid_for(name, grid), None, with_subclassed_processors)


def for_training(model):
    if model._supports_gradient_checkpointing:
        # diffusers' default function takes no keywords, but HunyuanImage passes some.
        model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=False))
    with_lora(model)


@pytest.mark.slow(except_for=6)
@pytest.mark.more(except_for=2)
@pytest.mark.parametrize("name", ZOO)
def test_lora_with_checkpointing(name):
    on_ranks(3, compare, name, UNEVEN, None, for_training)


@pytest.mark.slow(except_for=10)
@pytest.mark.parametrize("name", EVERY)
def test_convert_needs_no_process_group(name):
    stock, inputs = build(name, grid_for(name, UNEVEN))
    model = convert(copy.deepcopy(stock))
    with seqfuse.explain() as records:
        got = results(model, inputs)
    assert records and all(record.strategy is None for record in records)
    assert_as_on_one_device(got, stock, inputs)


def _compiled_blocks(name, change):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    stock, inputs = build(name)
    if change:
        change(stock)
    model, counter = parallelize(copy.deepcopy(stock)), CompileCounterWithBackend("aot_eager")
    blocks = [b for each in PLANS[type(model).__name__].blocks for b in each.of(model)]
    for block in blocks:
        block.compile(fullgraph=name != "mochi", backend=counter)  # its processor reads its mask
    for _ in range(2):
        got = results(model, inputs, average=True)
    for unused in got.keys() - results(stock, inputs).keys():  # the compiler gives those zeros
        assert not got.pop(unused).any()
    assert_as_on_one_device(got, stock, inputs)
    return counter.frame_count


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.more if n == "flux" else pytest.mark.slow) for n in ZOO],
)
def test_compiled_blocks(name):
    assert on_ranks(2, _compiled_blocks, name, None)[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan", "ltx", "flux", "hunyuan", "qwen", "cogvideox"])
def test_compiled_blocks_with_subclassed_processors(name):
    graphs = on_ranks(2, _compiled_blocks, name, with_subclassed_processors)[0]
    assert (
        graphs <= 2
    )  # the first block's input may lie otherwise, or the second is of another kind


def _fused(name):
    model, inputs = build(name)
    parallelize(model)
    with torch.no_grad(), seqfuse.explain() as records:
        model(**inputs)
    return [(record.strategy is not None, record.reason) for record in records]


SINGLE_STREAM = "there is no to_out for attention alone"


@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        *(
            (name, [None, None])
            for name in ("wan", "ltx", "qwen", "hunyuan15", "cogvideox: rotary")
        ),
        *((name, [None, SINGLE_STREAM]) for name in ("flux", "flux2", "hunyuan")),
        ("cosmos", ["the processor CosmosAttnProcessor2_0 calls the projections itself"] * 2),
    ],
)
def test_explain_shows_what_is_fused(name, reasons):
    assert on_ranks(3, _fused, name)[0] == [(True, reason) for reason in reasons]


def test_every_plan_is_tested_and_every_class_with_diffusers_own_plan_has_one():
    import diffusers

    assert sorted(kind for kind, _ in ZOO.values()) == sorted(PLANS)
    names = [name for name in dir(diffusers) if re.search("Transformer.DModel$", name)]
    theirs = {name: getattr(getattr(diffusers, name), "_cp_plan", None) for name in names}
    assert len(set(filter(theirs.get, theirs))) >= 11
    assert set(filter(theirs.get, theirs)) <= set(PLANS)


def test_the_manual_has_the_table_of_the_plans():
    from seqfuse.integrations.diffusers.table import markdown

    assert markdown() in (Path(__file__).parents[2] / "docs" / "diffusers.md").read_text()
