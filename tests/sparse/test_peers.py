"""Our attention beside what NATTEN and transformers' Swin compute."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import seqfuse
from tests.support import DEVICE

MASKS = Path(__file__).parents[3] / "shared" / "masks" / "natten.safetensors"


def natten_configs():
    if not MASKS.exists():
        return {}  # pytest then reports the test as skipped
    with safe_open(MASKS, "pt") as file:
        return json.loads(file.metadata()["configs"])


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.more)])
@pytest.mark.parametrize(("name", "config"), natten_configs().items(), ids=list(natten_configs()))
def test_nattens_masks(name, config, backend):
    with safe_open(MASKS, "pt") as file:
        mask = file.get_tensor(name)
    fields = (config[field] for field in ("kernel_size", "stride", "dilation", "is_causal"))
    pattern, grid, tokens = seqfuse.Neighborhood(*fields), config["shape"], len(mask)
    assert torch.equal(pattern.mask(grid), mask)

    # With equal scores and a one-hot v, the output is the mask over each row's count.
    width = min(tokens, 256)
    v = torch.nn.functional.pad(torch.eye(tokens), (0, -tokens % width)).view(1, *grid, -1, width)
    with seqfuse.use_backend(backend):
        out = seqfuse.attention(*(t.to(DEVICE) for t in (0 * v, 0 * v, v)), pattern=pattern)
    torch.testing.assert_close(out.view(tokens, -1)[:, :tokens].cpu(), mask / mask.sum(1, True))


@pytest.mark.parametrize("backend", ["torch", pytest.param("fused", marks=pytest.mark.more)])
@pytest.mark.parametrize("shift", [0, 2])
def test_a_swin_layer_and_its_tables_gradient(shift, backend):
    from transformers.models.swin.modeling_swin import SwinConfig, SwinLayer

    size, grid, heads = 5, (10, 15), 2
    config = SwinConfig(window_size=size, attn_implementation="eager")
    swin = SwinLayer(config, 16, grid, heads, shift_size=shift).to(DEVICE)
    attention, x = swin.attention, torch.randn(1, 150, 16).to(DEVICE).requires_grad_()
    table = attention.relative_position_bias.relative_position_bias_table
    torch.nn.init.normal_(table)

    projections = attention.q_proj, attention.k_proj, attention.v_proj
    with seqfuse.use_backend(backend):
        y = x + seqfuse.attention_block(
            swin.layernorm_before(x),
            [layer.weight for layer in projections],
            [layer.bias for layer in projections],
            attention.o_proj.weight,
            attention.o_proj.bias,
            heads,
            grid=grid,
            window=(size, size),
            shift=(size - shift,) * 2,
            relative_bias=table.T.unflatten(1, (2 * size - 1,) * 2),
        )
    ys, dy = (y + swin.mlp(swin.layernorm_after(y)), swin(x, grid)[0]), torch.randn_like(x)
    leaves = x, table, attention.q_proj.weight
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, leaves, dy)) for y in ys))
