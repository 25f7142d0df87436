"""`DistriAttentionTP` around the real diffusers classes."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from diffusers.models import attention_processor as stock
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from seqfuse.compat.distrifuser import DistriAttentionTP, DistriConfig
from seqfuse.nn import TensorParallelAttention
from seqfuse.tensor_parallel.sharded_parameters import sharding_of
from tests.support.compare import evaluate
from tests.support.counting import counted
from tests.support.ranks import on_ranks
from tests.support.splits import assert_splits

CROSS, IMAGE = {"cross_attention_dim": 6}, {"hidden_states": (2, 32, 2, 3)}
TEXT = {"encoder_hidden_states": (2, 7, 6)}
CASES = [  # the module's options, and the shapes of its arguments; "n" is B·heads
    ({}, {}),
    ({"bias": True, "residual_connection": True, "rescale_output_factor": 1.5}, {}),
    ({"norm_num_groups": 4, "out_bias": False}, {"attention_mask": (2, 5, 5)}),
    (CROSS | {"cross_attention_norm": "layer_norm"}, TEXT | {"attention_mask": (2, 1, 7)}),
    (CROSS | {"cross_attention_norm": "group_norm", "cross_attention_norm_num_groups": 2}, TEXT),
    (CROSS, TEXT | {"attention_mask": ("n", 5, 7)}),
    ({"scale_qk": False}, {"attention_mask": ("n", 1, 5)}),
    ({"scale_qk": False, "qk_norm": "layer_norm"}, {}),
    ({"out_dim": 12}, {}),
    ({"norm_num_groups": 4, "residual_connection": True}, IMAGE),
    ({"spatial_norm_dim": 3, "residual_connection": True}, IMAGE | {"temb": (2, 3, 1, 1)}),
    *(({"qk_norm": norm}, {}) for norm in ("layer_norm", "fp32_layer_norm", "rms_norm", "l2")),
]


def attention(heads=10, **options):
    module = stock.Attention(32, heads=heads, dim_head=4, **options).eval()
    for name, parameter in module.named_parameters():
        if "norm" in name:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return module


def assert_same(dense, wrapped, tensors, call=None):
    dense.zero_grad(), wrapped.zero_grad()
    call = wrapped if call is None else call
    assert_close(evaluate(call, tensors), evaluate(dense, tensors), rtol=1e-5, atol=1e-5)
    for theirs, ours in zip(dense.parameters(), wrapped.parameters(), strict=True):
        sharding = sharding_of(ours)
        expected = theirs.grad if sharding is None else sharding.cut(theirs.grad)
        assert_close(ours.grad, expected, rtol=1e-5, atol=1e-5)


def cases(heads, counts, split):
    config = DistriConfig(split_batch=split)
    assert config.n_device_per_batch == len(counts)
    assert divmod(dist.get_rank(), len(counts)) == (config.batch_idx(), config.split_idx())
    torch.manual_seed(config.batch_idx())
    for options, shapes in CASES:
        dense = attention(heads, **options)
        module = copy.deepcopy(dense)
        wrapped = DistriAttentionTP(module, config)
        assert wrapped.module is module
        assert list(wrapped.state_dict()) == [f"module.{key}" for key in dense.state_dict()]
        if "out_dim" not in options:
            own, first = counts[config.split_idx()], sum(counts[: config.split_idx()])
            assert wrapped.sliced_heads == module.heads == own
            assert torch.equal(module.to_k.weight, dense.to_k.weight[4 * first :][: 4 * own])
        tensors = {
            name: torch.randn([2 * heads if n == "n" else n for n in shape])
            for name, shape in ({"hidden_states": (2, 5, 32)} | shapes).items()
        }
        assert_same(dense, wrapped, tensors)
        if "attention_mask" in tensors and "scale_qk" not in options:
            tensors["attention_mask"] = tensors["attention_mask"] > -0.5
            assert_same(dense, wrapped, tensors)
            assert wrapped.counter == 2
        wrapped.set_counter()
        assert wrapped.counter == 0


@pytest.mark.parametrize(
    ("heads", "counts", "split"),
    [(10, (3, 3, 2, 2), False), (2, (1, 1, 0, 0), False), (3, (2, 1), True)],
)
def test_against_the_unwrapped_module(heads, counts, split):
    on_ranks(4, cases, heads, counts, split)


def unet():
    from diffusers import UNet2DConditionModel

    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    sizes = {"layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 3}
    dense = UNet2DConditionModel(8, block_out_channels=(12, 24), **blocks, **sizes, **CROSS).eval()
    model, config = copy.deepcopy(dense), DistriConfig(do_classifier_free_guidance=False)
    for name, module in list(model.named_modules()):
        if isinstance(module, stock.Attention):
            model.set_submodule(name, DistriAttentionTP(module, config))
    inputs = torch.randn(2, 4, 8, 8), 10, torch.randn(2, 7, 6)
    mask = {"encoder_attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}
    with torch.no_grad():
        assert_close(model(*inputs, **mask)[0], dense(*inputs, **mask)[0], rtol=0, atol=1e-5)
    return [module.counter for module in model.modules() if isinstance(module, DistriAttentionTP)]


def test_a_unet():
    assert on_ranks(2, unet) == [[1] * 8] * 2


def with_pytorch():
    dense, x = (
        attention(3, qk_norm="rms_norm", dropout=0.5),
        {"hidden_states": torch.randn(2, 5, 32)},
    )
    alone = DistriAttentionTP(copy.deepcopy(dense), DistriConfig())  # a group of one
    assert_same(dense, copy.deepcopy(alone), x)
    wrapped = DistriAttentionTP(copy.deepcopy(dense), DistriConfig(False))
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    for _ in range(3):
        assert_same(dense, wrapped, x, torch.compile(wrapped, fullgraph=True, backend=counter))
    assert (counter.frame_count, wrapped.counter) == (1, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(wrapped(**x), dense(**x), rtol=0.02, atol=0.02)

    results = []  # with one seed the ranks drop the same entries, but never of the bias
    for module in (wrapped, dense):
        torch.manual_seed(1)
        results.append(module.train()(**x))
    bias = dense.to_out[0].bias
    assert_close(results[0], torch.where(results[1] == 0, bias, results[1] - bias))

    chunked = TensorParallelAttention(attention(), chunks=3)
    chunked(**x)  # the first call also compares the ranks' settings
    with counted() as work:
        chunked(**x)
    assert len(work.sent) == 2 * 3


def test_compile_autocast_copies_dropout_and_chunks():
    on_ranks(2, with_pytorch)


def without_heads(compiler):
    """Ranks 2 and 3 have no heads, so their graphs differ from the others'."""
    config, context = DistriConfig(False), torch.randn(2, 7, 6)
    dense = attention(2, qk_norm="layer_norm", residual_connection=True, **CROSS)
    layers = torch.nn.ModuleList(DistriAttentionTP(copy.deepcopy(dense), config) for _ in range(2))
    tensors = {"hidden_states": torch.randn(2, 5, 32), "encoder_hidden_states": context}
    if compiler is None:
        x = tensors["hidden_states"]
        assert_splits(
            layers, x, call=lambda x: layers[1](layers[0](x, context), context), quiet=False
        )
    else:
        assert_same(
            dense, layers[0], tensors, torch.compile(layers[0], fullgraph=True, backend=compiler)
        )


@pytest.mark.parametrize("compiler", [None, pytest.param("inductor", marks=pytest.mark.slow)])
def test_split_or_compiled_backward_with_ranks_that_have_no_heads(compiler):
    on_ranks(4, without_heads, compiler)


def refusals():
    import peft
    from diffusers.models.transformers.transformer_flux import FluxAttention

    config, fused, adapted = DistriConfig(False), attention(), attention()
    fused.fuse_projections()
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["to_v"]), adapted)
    added = {"added_kv_proj_dim": 4}
    for module, message in [
        (attention(qk_norm="rms_norm_across_heads", kv_heads=10), "across heads"),
        (attention(qk_norm="layer_norm_across_heads", kv_heads=10), "across heads"),
        (attention(kv_heads=5), "kv_heads"),
        (attention(**added), "added_kv_proj_dim"),
        (attention(**added, only_cross_attention=True), "only_cross_attention"),
        (attention(context_pre_only=False), "context_pre_only"),
        (attention(pre_only=True), "pre_only"),
        (attention(is_causal=True), "is_causal"),
        (attention(processor=stock.SlicedAttnProcessor(1)), "SlicedAttnProcessor"),
        (fused, "fused"),
        (adapted, "to_v .*LoRA"),
        (FluxAttention(8, 2, 4), "FluxAttention"),
        (DistriAttentionTP(attention(), config).module, "already sharded"),
    ]:
        before, heads = copy.deepcopy(module.state_dict()), module.heads
        with pytest.raises((TypeError, ValueError), match=message):
            DistriAttentionTP(module, config)
        assert_close((module.state_dict(), module.heads), (before, heads))

    wrapped, x = DistriAttentionTP(attention(), config), torch.ones(2, 5, 32)
    for name, value in [
        ("hidden_states", x[..., :8]),
        ("encoder_hidden_states", x[:1]),
        ("image_rotary_emb", x),
        *itertools.product(["attention_mask"], [torch.ones(2, 1, 4), torch.ones(3, 1, 5), [1]]),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            wrapped(**{"hidden_states": x, name: value})
    wrapped(x, image_rotary_emb=None)
    assert wrapped.counter == 1
    wrapped.module.set_processor(stock.SlicedAttnProcessor(1))
    with pytest.raises(ValueError, match="processor"):
        wrapped(x)


def hooked():
    from diffusers.hooks import HookRegistry, ModelHook

    def registry(module):
        return HookRegistry.check_if_exists_or_initialize(module)

    config, x = DistriConfig(False), torch.ones(2, 5, 32)
    for add, message in [
        (lambda module: module.register_forward_hook(lambda *_: x), "a hook"),
        (lambda module: setattr(module, "forward", torch.neg), "a replaced forward"),
        (lambda module: registry(module).register_hook(ModelHook(), "any"), "ModelHook"),
    ]:
        module, wrapped = attention(), DistriAttentionTP(attention(), config)
        before = wrapped(x)
        add(module), add(wrapped.module)
        with pytest.raises(TypeError, match=f"{message}, which would be lost"):
            DistriAttentionTP(module, config)
        with pytest.raises(TypeError, match=f"{message}, which would be lost"):
            wrapped(x)
    registry(wrapped.module).remove_hook("any")
    assert_close(wrapped(x), before)


def test_a_hook_on_the_wrapped_module_is_refused():
    on_ranks(2, hooked)


def test_refusals():
    on_ranks(2, refusals)
    with pytest.raises(ValueError, match="no process group"):
        DistriConfig()
