"""Tiny random models give with "seqfuse" what they give with eager attention."""

import contextlib

import pytest
import torch
import transformers
from transformers import masking_utils

import seqfuse
from tests.integrations.transformers_models import (
    DECODER,
    DECODERS,
    ENCODERS,
    HYBRID,
    TOKENS,
    VISION,
    assert_like_eager,
    batch,
    generated,
    results,
    tiny,
    twin,
)

# A mask that is built behind our back gives the right numbers, but only this warning shows it.
pytestmark = pytest.mark.filterwarnings("error:.*attention mask was read outside seqfuse")
KINDS = "plain", "ones", "right", "left", "holes", "packed"
MAIN = "llama", "gemma2", "gpt_oss", "modernbert"


def check_batch(model, kind, context=contextlib.nullcontext):
    inputs, real = batch(kind)

    def run(model):
        with context():
            return model(**inputs)[0][real]

    assert assert_like_eager(model, run)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MAIN)
def test_outputs_and_gradients(name, kind):
    check_batch(tiny(name), kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", sorted({*DECODERS, *ENCODERS} - {*MAIN}))
def test_other_families(name, kind):
    check_batch(tiny(name), kind)


@pytest.mark.slow(except_for=1)
@pytest.mark.more
@pytest.mark.parametrize("kind", ["right", "left", "packed"])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "modernbert"])
def test_on_the_triton_kernels(name, kind, launches):
    check_batch(tiny(name), kind, lambda: seqfuse.use_backend("triton"))
    assert launches


@pytest.mark.parametrize("name", ["vit", "clip_vision_model"])
def test_images(name):
    pixels = torch.randn(2, 3, 8, 8)
    assert assert_like_eager(tiny(name), lambda model: model(pixels.to(model.dtype))[0])


@pytest.mark.parametrize("kind", ["right", "left"])
def test_t5_with_its_position_bias_and_cross_attention(kind):
    inputs, _ = batch(kind)
    inputs["decoder_input_ids"] = torch.randint(64, (2, 5))
    model = tiny("t5", "AutoModelForSeq2SeqLM")
    assert len(assert_like_eager(model, lambda model: model(**inputs).logits)) == 6


def test_the_vision_tower_of_qwen2_vl():
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

    config = qwen.Qwen2VLVisionConfig(
        depth=2, embed_dim=32, hidden_size=16, num_heads=2, patch_size=2, initializer_range=0.2
    )
    model = qwen.Qwen2VisionTransformerPretrainedModel(config)
    model.set_attn_implementation("seqfuse")
    patches, grids = torch.randn(24, 24), torch.tensor([[1, 4, 4], [1, 2, 4]])
    assert assert_like_eager(model, lambda model: model(patches.to(model.dtype), grids)[0])


@pytest.mark.parametrize("kind", ["plain", "left"])
def test_the_image_tokens_of_gemma3_see_each_other(kind):
    model = tiny(
        "gemma3", text_config=HYBRID, vision_config=VISION, mm_tokens_per_image=4, image_token_id=2
    )
    torch.nn.init.normal_(model.multi_modal_projector.mm_input_projection_weight)
    (inputs, real), pixels = batch(kind), torch.randn(2, 3, 8, 8)
    inputs["input_ids"][:, 6:10] = 2
    inputs["token_type_ids"] = (inputs["input_ids"] == 2).long()
    assert assert_like_eager(
        model, lambda model: model(**inputs, pixel_values=pixels.to(model.dtype))[0][real]
    )


def test_a_decoder_that_is_told_not_to_be_causal():
    for kind in ("plain", "right"):
        inputs, real = batch(kind)
        assert_like_eager(tiny("gemma2"), lambda m, i=inputs, r=real: m(**i, is_causal=False)[0][r])


@pytest.mark.parametrize("is_boolean", [False, True])
def test_a_dense_mask_of_the_user(is_boolean):
    inputs, _ = batch("plain")
    allowed = (torch.rand(2, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)
    added = torch.where(allowed, 0.0 if is_boolean else torch.randn(TOKENS), -torch.inf)
    assert_like_eager(
        tiny("llama"),
        lambda model: model(**inputs, attention_mask=allowed if is_boolean else added)[0],
        lambda model: model(**inputs, attention_mask=added)[0],
    )


@pytest.mark.parametrize(("name", "calls"), [("doge", 2), ("bloom", 0)])
def test_a_model_that_reads_its_mask_gets_that_of_eager_attention(name, calls):
    inputs, real = batch("holes")
    with pytest.warns(UserWarning, match="mask was read outside seqfuse"):
        records = assert_like_eager(tiny(name), lambda model: model(**inputs)[0][real])
    assert len(records) == calls


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens", "both"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_flattened_sequences_do_not_see_each_other(marks, use_cache):
    sequences = [torch.randint(3, 64, (length,)) for length in (6, 1, 9)]
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=marks != "position_ids", return_position_ids=marks != "cu_seq_lens"
    )
    inputs = collate([{"input_ids": ids.tolist()} for ids in sequences])

    def one_by_one(model):
        first, logits = 0, []
        for ids in sequences:
            positions = torch.arange(first, first + len(ids))[None]
            logits.append(model(ids[None], position_ids=positions).logits)
            first += len(ids) if marks == "cu_seq_lens" else 0
        return torch.cat(logits, 1)

    assert_like_eager(tiny("gemma2"), lambda m: m(**inputs, use_cache=use_cache).logits, one_by_one)


@pytest.mark.parametrize("kind", ["left", "packed"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(kind, autocast):
    inputs, real = batch(kind)

    def run(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):  # it leaves float64 alone
            return model(**inputs).logits[real]

    model = tiny("gemma2")
    assert_like_eager(model if autocast else model.bfloat16(), run)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["left", "packed"])
def test_checkpointing_repeats_the_dropout(kind, reentrant):
    model, (inputs, real) = tiny("gemma2", attention_dropout=0.5).train(), batch(kind)

    def run(model, seed=0):
        torch.manual_seed(seed)
        return model(**inputs | {"use_cache": False}).logits[real]

    expected = results(model, run)
    assert not torch.allclose(run(model, seed=1), expected["output"])
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(results(model, run), expected)


def test_switching_a_model_there_and_back():
    config = transformers.LlamaConfig(**DECODER)
    model, (inputs, _) = transformers.LlamaForCausalLM(config), batch("left")
    for name, calls in (("seqfuse", 2), ("sdpa", 0)):
        model.set_attn_implementation(name)
        with seqfuse.explain() as records:
            model(**inputs)
        assert len(records) == calls


GENERATING = {
    "dynamic": {},
    "static": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "beams": {"num_beams": 2},
    "chunks": {"prefill_chunk_size": 5},
    "static chunks": {"cache_implementation": "static", "prefill_chunk_size": 3},
}


def check_generate(model, inputs, **options):
    with seqfuse.explain() as records:
        got = generated(model, inputs, **options)
    assert records
    torch.testing.assert_close(got, generated(twin(model), inputs, **options))


@pytest.mark.parametrize("way", GENERATING)
@pytest.mark.parametrize("kind", ["plain", "left"])
def test_generate(kind, way):
    check_generate(tiny("gemma2"), batch(kind)[0], **GENERATING[way])


@pytest.mark.slow(except_for=4)
@pytest.mark.parametrize("way", GENERATING)
@pytest.mark.parametrize("tokens", [2, TOKENS])
@pytest.mark.parametrize("name", sorted({*DECODERS} - {"gemma2"}))
def test_generate_in_other_families(name, tokens, way):
    inputs, _ = batch("holes" if tokens == TOKENS else "plain", tokens)
    check_generate(tiny(name), inputs, **GENERATING[way])


@pytest.mark.parametrize("way", ["dynamic", "static", "beams"])
def test_generate_with_an_encoder(way):
    check_generate(tiny("t5", "AutoModelForSeq2SeqLM"), batch("right")[0], **GENERATING[way])


def test_generate_with_guessed_tokens_that_are_taken_back():
    inputs = {"input_ids": torch.arange(3, 64).repeat(2)[None]}
    check_generate(tiny("llama"), inputs, prompt_lookup_num_tokens=3)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.slow(except_for=1)
@pytest.mark.more
@pytest.mark.parametrize("kind", ["plain", "left", "packed"])
@pytest.mark.parametrize("name", ["gemma2", "modernbert", "llama4_text"])
def test_compiled(name, kind):
    inputs, real = batch(kind)
    assert assert_like_eager(
        tiny(name), lambda model: compiled(model)(**inputs)[0][real], lambda m: m(**inputs)[0][real]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["left", "packed"])
def test_compiled_layers_with_checkpointing(kind):
    model, (inputs, real) = tiny("gemma2").train(), batch(kind)
    expected = results(model, lambda model: model(**inputs)[0][real])
    model.activation_checkpointing_enable()
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.self_attn.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(model, lambda model: model(**inputs)[0][real]), expected)


@pytest.mark.more
def test_one_graph_serves_every_step_with_a_static_cache():
    model, (inputs, _), graphs = tiny("llama", num_hidden_layers=1), batch("left"), []
    expected = generated(twin(model), inputs)
    model.forward = compiled(model.forward, lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(generated(model, inputs, cache_implementation="static"), expected)
    assert len(graphs) == 2  # the prompt, and the steps


@pytest.mark.slow
def test_a_compiled_static_cache_fills_its_window_and_slides_on():
    model, (inputs, _) = tiny("mistral", num_hidden_layers=1), batch("holes", 3)
    expected = generated(twin(model), inputs)
    model.forward = compiled(model.forward, "eager")
    torch.testing.assert_close(generated(model, inputs, cache_implementation="static"), expected)


@pytest.mark.slow
def test_exported():
    model, (inputs, real) = tiny("gemma2"), batch("left")
    program = torch.export.export(model, (), batch("right")[0] | {"use_cache": False})
    got = program.module()(**inputs, use_cache=False).logits
    torch.testing.assert_close(got[real], twin(model)(**inputs).logits[real])


def test_attention_weights_are_refused():
    with pytest.raises(NotImplementedError, match="output_attentions in LlamaAttention"):
        tiny("llama")(**batch("plain")[0], output_attentions=True)


def test_a_mask_function_of_the_user():
    inputs, real = batch("left")

    def run(model):
        embeds = torch.empty(2, TOKENS, 0)
        mask = masking_utils.create_causal_mask(
            model.config, embeds, real, None, and_mask_function=lambda b, h, q, k: (q - k) % 2 == 0
        )
        return model(inputs["input_ids"], attention_mask=mask)[0][real]

    assert assert_like_eager(tiny("llama"), run)
