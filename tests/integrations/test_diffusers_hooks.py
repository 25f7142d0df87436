"""diffusers' hooks and caches, and accelerate's wrappers, give one device's result or a refusal."""

import contextlib
import copy
import inspect
import io
import json
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.integrations.diffusers import parallelize, restore
from tests.integrations.models import (
    assert_as_on_one_device,
    assert_refused,
    build,
    layers_of,
    mixed_precision,
    results,
)
from tests.support import DEVICE
from tests.support.ranks import on_ranks

UNEVEN, EMPTY = (2, 2, 5), (1, 1, 2)
CLOSE = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}  # the mean of the gradients is float64
SCORES = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
SKIPS = {
    "scores": SCORES,
    "temporal scores": SCORES | {"fqn": "temporal_transformer_blocks"},
    "attention": {"skip_ff": False},
    "feed-forward": {"skip_attention": False},
    "block": {},
}


def with_hook(name, grid, add, first):
    """A stock and a parallel model that both have a hook, and their inputs."""
    stock, inputs = build(name, grid)
    model = copy.deepcopy(stock)
    for step in (add, parallelize) if first else (parallelize, add):
        step(model)
    add(stock)
    return stock, model, inputs


def _skipped(name, skip, first):
    from diffusers.hooks import HookRegistry, LayerSkipConfig, _helpers, apply_layer_skip
    from diffusers.models.attention_processor import AttnProcessor2_0, CogVideoXAttnProcessor2_0
    from diffusers.models.transformers.transformer_wan import WanAttnProcessor

    def add(model):
        blocks = "blocks" if name == "wan" else "transformer_blocks"
        apply_layer_skip(model, LayerSkipConfig([1], **{"fqn": blocks} | SKIPS[skip]))

    # diffusers can skip the attention of these two only once a user has registered them.
    registry = _helpers.AttentionProcessorRegistry
    usual = registry.get(AttnProcessor2_0)
    more = dict.fromkeys([WanAttnProcessor, CogVideoXAttnProcessor2_0], usual)
    with mock.patch.dict(registry._registry, more):
        stock, model, inputs = with_hook(name, (2, 1, 2) if first else UNEVEN, add, first)
    expected = results(stock, inputs)
    torch.testing.assert_close(results(model, inputs, average=True), expected, **CLOSE)

    for one in (stock, model):
        HookRegistry.check_if_exists_or_initialize(one).remove_hook("layer_skip_hook")
    with torch.no_grad():
        unperturbed = stock(**inputs).sample
        torch.testing.assert_close(model(**inputs).sample, unperturbed)
    assert (unperturbed - expected["output"]).abs().max() > 1e-2


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("name", "skip"),
    [*(("latte", skip) for skip in SKIPS), ("wan", "scores"), ("cogvideox: rotary", "scores")],
)
def test_skipped_layers(name, skip, first):
    on_ranks(3, _skipped, name, skip, first)


def denoise(model, inputs, steps):
    """The outputs of some steps on inputs that change."""
    video, outputs = inputs["hidden_states"], []
    for step in range(steps):
        with torch.no_grad(), model.cache_context("cond"):
            outputs.append(
                model(**inputs | {"hidden_states": (video + step).sin() * (step + 1)})[0]
            )
    return outputs


def _calibrated(name, grid, first):
    from diffusers import MagCacheConfig

    config = MagCacheConfig(calibrate=True, num_inference_steps=3)
    *models, inputs = with_hook(name, grid, lambda model: model.enable_cache(config), first)
    ratios = []
    for model in models:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            denoise(model, inputs, 3)
        ratios.append(json.loads(printed.getvalue().strip().splitlines()[-1].replace("nan", "NaN")))
    assert ratios[1] == pytest.approx(ratios[0], rel=1e-5) and len(set(ratios[0])) == 3
    return ratios[1]


@pytest.mark.parametrize(("grid", "first"), [(UNEVEN, False), (EMPTY, True)])
@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_mag_cache_calibrates_on_all_tokens(name, grid, first):
    first_rank, *others = on_ranks(3, _calibrated, name, grid, first)
    assert others == [first_rank] * 2


def _cached(name, cache, grid, first):
    import diffusers

    taylor = {"disable_cache_before_step": 2, "taylor_factors_dtype": torch.float32}
    config = {
        "mag": lambda: diffusers.MagCacheConfig(mag_ratios=[1.0] * 4, num_inference_steps=4),
        "taylor": lambda: diffusers.TaylorSeerCacheConfig(**taylor, cache_identifiers=[".*attn1"]),
        "taylor lite": lambda: diffusers.TaylorSeerCacheConfig(**taylor, use_lite_mode=True),
        "faster": lambda: diffusers.FasterCacheConfig(
            temporal_attention_block_skip_range=2,
            current_timestep_callback=lambda: 500,
            attention_weight_callback=lambda _: 0.5,
            tensor_format="BFCHW" if name == "cogvideox" else "BCFHW",
        ),
    }[cache]
    stock, model, inputs = with_hook(name, grid, lambda one: one.enable_cache(config()), first)
    expected = denoise(stock, inputs, 4)
    torch.testing.assert_close(denoise(model, inputs, 4), expected, **CLOSE)
    stock.disable_cache()
    assert not torch.allclose(torch.cat(denoise(stock, inputs, 4)), torch.cat(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "cache", "grid"),
    [
        ("wan", "mag", UNEVEN),
        ("cogvideox", "mag", EMPTY),
        ("wan", "taylor", EMPTY),
        ("latte", "taylor", UNEVEN),
        ("cogvideox", "taylor lite", UNEVEN),
        ("cogvideox", "faster", UNEVEN),
        ("latte", "faster", (2, 1, 2)),
    ],
)
@pytest.mark.more(except_for=4)
@pytest.mark.parametrize("first", [False, True])
def test_caches_that_follow_a_schedule(name, cache, grid, first):
    on_ranks(3, _cached, name, cache, grid, first)


def _cached_by_the_tokens(name, cache, grid, first):
    """Only the first tokens change, so a rank that looked at its own would decide otherwise."""
    from diffusers.hooks import FirstBlockCacheConfig, SeaCacheConfig, apply_first_block_cache

    def add(model):
        if cache == "sea":
            model.enable_cache(SeaCacheConfig(threshold=0.02))
        else:
            apply_first_block_cache(model, FirstBlockCacheConfig(threshold=0.01))

    stock, model, inputs = with_hook(name, grid, add, first)
    outputs, computed = {stock: [], model: []}, {stock: [], model: []}
    for each in (stock, model):
        last_block = [m for m in each.modules() if hasattr(m, "_diffusers_hook")][-1]
        for layer in layers_of(last_block):
            layer.register_forward_hook(
                lambda *_, n=outputs[each], to=computed[each]: to.append(len(n))
            )
        for step, change in enumerate([0, 1e-4, 3, 3, -3, -3]):
            latents = inputs["hidden_states"].clone()
            (latents[:, :1] if latents.dim() == 3 else latents[..., :1, :2]).add_(change)
            context = {"step_index": step, "sigma": 0.5, "num_inference_steps": 7}
            with torch.no_grad(), each.cache_context("cond", **context):
                outputs[each].append(each(**inputs | {"hidden_states": latents})[0])
    assert computed[model] == computed[stock] and set(computed[stock]) == {0, 2, 4}
    torch.testing.assert_close(outputs[model], outputs[stock], **CLOSE)


@pytest.mark.more(except_for=3)
@pytest.mark.parametrize(("grid", "first"), [(UNEVEN, False), (EMPTY, True)])
@pytest.mark.parametrize(
    ("name", "cache"),
    [
        *((name, "first block") for name in ("wan", "flux", "hunyuan", "ltx", "qwen")),
        ("wan", "sea"),
    ],
)
def test_caches_that_look_at_the_tokens(name, cache, grid, first):
    on_ranks(3, _cached_by_the_tokens, name, cache, grid, first)


def _stored_in_a_narrow_dtype():
    def add(model):
        model.enable_layerwise_casting(torch.bfloat16, torch.float32)

    stock, model, inputs = with_hook("latte", UNEVEN, add, True)
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).sample, stock(**inputs).sample)


def test_layerwise_casting():
    on_ranks(3, _stored_in_a_narrow_dtype)


def blur(model, blocks="transformer_blocks"):
    from diffusers.hooks import smoothed_energy_guidance_utils as guidance

    config = guidance.SmoothedEnergyGuidanceConfig([0], blocks)
    guidance._apply_smoothed_energy_guidance_hook(model, config, 1.0, name="any name")


def mag_cache(model):
    from diffusers import MagCacheConfig

    model.enable_cache(MagCacheConfig(calibrate=True))


def _refused(name, add, message):
    model, inputs = build(name)
    later = parallelize(copy.deepcopy(model))
    add(model)
    assert_refused(model, TypeError, message)
    later(**inputs)
    if dist.get_rank() == 1:
        add(later)
    with pytest.raises(TypeError, match=message):
        later(**inputs)


@pytest.mark.parametrize(
    ("name", "add", "message"),
    [
        ("latte", blur, "SmoothedEnergyGuidanceHook"),
        ("cogvideox", blur, "SmoothedEnergyGuidanceHook"),
        ("latte", mag_cache, "MagCache"),
    ],
)
def test_a_hook_that_mixes_tokens_is_refused_on_every_rank(name, add, message):
    on_ranks(3, _refused, name, add, message)


def _blurred_over_frames():
    def add(model):
        blur(model, "temporal_transformer_blocks")

    stock, model, inputs = with_hook("latte", (4, 1, 5), add, True)
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).sample, stock(**inputs).sample)


def test_a_blur_over_frames_needs_no_other_rank():
    on_ranks(3, _blurred_over_frames)


def _prepared(name, first):
    stock, inputs = build(name)
    with mixed_precision() as accelerator:
        model = copy.deepcopy(stock)
        model = parallelize(accelerator.prepare_model(parallelize(model) if first else model))
        twin = copy.deepcopy(model)
        assert inspect.signature(twin.forward) == inspect.signature(stock.forward)
        with torch.no_grad():
            before = model(**inputs).sample
            model.proj_out.bias += 10
            assert torch.equal(twin(**inputs).sample, before)
            assert (model(**inputs).sample - before).min() > 9
        twin = accelerator.unwrap_model(twin, keep_fp32_wrapper=False)
    torch.save(twin, saved := io.BytesIO())
    twin = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert_as_on_one_device(results(twin, inputs, average=True), stock, inputs)


@pytest.mark.parametrize(("name", "first"), [("wan", False), ("latte", True)])
def test_a_copy_of_a_prepared_model_is_independent(name, first):
    on_ranks(3, _prepared, name, first)


def _through_accelerate(first):
    stock, inputs = build("flux")
    model = copy.deepcopy(stock)
    with mixed_precision() as accelerator:
        prepared = accelerator.prepare_model(parallelize(model) if first else model)
        prepared = prepared if first else parallelize(prepared)
        reference = accelerator.prepare_model(copy.deepcopy(stock), evaluation_mode=True)
        with seqfuse.explain() as records:
            got = results(model, inputs, prepared, average=True)
        assert all(record.strategy for record in records) and len(records) == 2
        cast = torch.autocast(DEVICE.type, torch.bfloat16)(stock)
        assert_as_on_one_device(
            got, stock, inputs, torch.bfloat16, lambda **k: cast(**k)[0].float()
        )
        with torch.no_grad():
            assert torch.equal(restore(model)(**inputs)[0], reference(**inputs)[0])


@pytest.mark.parametrize("first", [False, True])
def test_accelerate_in_either_order(first):
    on_ranks(3, _through_accelerate, first)


def _prepared_after_a_hook():
    from diffusers.hooks import HookRegistry, ModelHook

    class Negating(ModelHook):
        def post_forward(self, module, output):
            return -output[0]

    model, inputs = build("wan")
    parallelize(model)
    with torch.no_grad(), mixed_precision() as accelerator:
        expected = -accelerator.prepare_model(copy.deepcopy(model))(**inputs)[0]
        HookRegistry.check_if_exists_or_initialize(model).register_hook(Negating(), "negating")
        assert torch.equal(accelerator.prepare_model(model)(**inputs), expected)


def test_prepare_keeps_a_hook_around_the_parallel_forward():
    on_ranks(3, _prepared_after_a_hook)


def _on_diffusers_backend(name, first):
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    calls, backend = [], AttentionBackendName._NATIVE_MATH

    def kernel(query, key, value, **options):  # as Sage's, it never calls PyTorch's
        calls.append(key.shape[1])
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value)

    stock, model, inputs = with_hook(
        name, UNEVEN, lambda one: one.set_attention_backend(backend.value), first
    )
    parallelize(model, seqfuse.SequenceParallel(strategy="heads"))
    with mock.patch.dict(_AttentionBackendRegistry._backends, {backend: kernel}):
        with torch.no_grad(), warnings.catch_warnings(action="error"):
            got, lengths = model(**inputs)[0], set(calls)
            torch.testing.assert_close(got, stock(**inputs)[0])
        assert max(lengths) == max(calls) >= 20  # the kernel was given all tokens
        with pytest.warns(UserWarning, match="'_native_math' has no effect.*gradients") as caught:
            got = [results(model, inputs, average=True) for _ in range(2)][1]
        assert len(caught) == 1
        torch.testing.assert_close(got, results(stock, inputs), **CLOSE)


@pytest.mark.parametrize(("name", "first"), [("wan", False), ("flux", True), ("helios", False)])
def test_diffusers_attention_backend_runs_inside_the_exchange_or_warns_once(name, first):
    on_ranks(3, _on_diffusers_backend, name, first)


def _with_an_ip_adapter():
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    stock, inputs = build("flux")
    stock.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(48, 6).to(DEVICE))
    images = torch.randn(2, 7, 6).to(DEVICE)  # as many tokens as two of the ranks hold
    inputs["joint_attention_kwargs"] = {"ip_hidden_states": [images]}
    model = parallelize(copy.deepcopy(stock))
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert_as_on_one_device(results(model, inputs, average=True), stock, inputs)


def test_an_ip_adapter():
    on_ranks(3, _with_an_ip_adapter)
