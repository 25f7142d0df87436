"""What a rank saves for backward inside the blocks, beside its share of what one device saves."""

import pytest

from bench.saved import saved_in_blocks
from seqfuse.integrations.diffusers import convert, parallelize
from tests.integrations.models import build
from tests.support.ranks import on_ranks

RANKS, GRID = 2, (2, 8, 16)  # 256 tokens, beside the 5 of text that every rank holds


def _ratios(name):
    model, inputs = build(name, GRID)
    stock = saved_in_blocks(model, inputs)
    converted = saved_in_blocks(convert(model), inputs)
    own = saved_in_blocks(parallelize(model), inputs)
    return RANKS * own / stock, RANKS * own / converted


@pytest.mark.more
@pytest.mark.parametrize("name", ["wan", "flux", "hunyuan", "ltx"])
def test_a_rank_saves_little_more_than_its_share(name):
    for over_stock, over_converted in on_ranks(RANKS, _ratios, name):
        assert over_stock <= 1.25
        assert 1 <= over_converted <= 1.25  # under 1, something is kept where no hook sees it
