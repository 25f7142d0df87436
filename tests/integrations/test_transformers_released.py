"""Released weights, loaded by name, beside eager attention. The first run downloads them."""

import functools

import pytest
import torch
import transformers

import seqfuse
import seqfuse.integrations.transformers
from tests.integrations.transformers_models import generated, results

pytestmark = pytest.mark.more
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Count: one, two, three, four,"]


def load(auto, name):
    return auto.from_pretrained(name, attn_implementation="seqfuse", dtype=torch.float32)


def assert_same(model, run, run_eager=None):
    """Both in float32, for models that take too long to copy and run in float64."""
    with seqfuse.explain() as records:
        got = results(model, run)
    assert records
    model.set_attn_implementation("eager")
    try:
        expected = results(model, run_eager or run)
    finally:
        model.set_attn_implementation("seqfuse")
    for name, tensor in expected.items():
        assert (got[name] - tensor).norm() < 1e-4 * tensor.norm(), name


@pytest.fixture(scope="module")
def smol():
    model = load(transformers.AutoModelForCausalLM, SMOL)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("self_attn" in name)
    return model


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def test_dinov2():
    model, pixels = load(transformers.AutoModel, "facebook/dinov2-small"), torch.randn(2, 3, 42, 56)
    assert_same(model.train(), lambda model: model(pixels)[0])


def test_whisper():
    name = "openai/whisper-tiny"
    model = load(transformers.AutoModelForSpeechSeq2Seq, name)
    chirp = torch.sin(torch.linspace(30, 130, 32000) ** 2).numpy()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(chirp, sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        assert_same(model, lambda model: model.model.encoder(features)[0])
        encoded = model.model.encoder(features)
        options = {"language": "en", "max_new_tokens": 4, "return_dict_in_generate": True}
        options |= {"encoder_outputs": encoded, "output_logits": True}
        assert_same(model, lambda model: torch.stack(model.generate(**options).logits))
    ids, real = torch.randint(1000, (2, 6)), torch.arange(6) >= torch.tensor([[0], [2]])
    inputs = {"decoder_input_ids": ids, "decoder_attention_mask": real}
    inputs["encoder_outputs"] = (encoded[0][:, :100].expand(2, -1, -1),)
    assert_same(model.train(), lambda model: model.model(**inputs)[0][real])


def test_smollm2_trains_on_a_padded_batch(smol):
    inputs = tokenizer()(PROMPTS, padding=True, padding_side="right", return_tensors="pt")
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    assert_same(smol.train(), lambda model: model(**inputs, labels=labels).loss)


def test_smollm2_trains_on_a_packed_batch_as_on_a_padded_one(smol):
    sequences = [{"input_ids": ids} for ids in tokenizer()(PROMPTS).input_ids]
    packed = transformers.DataCollatorWithFlattening()(sequences)
    padded = tokenizer()(PROMPTS, padding=True, padding_side="right", return_tensors="pt")
    labels = padded.input_ids.masked_fill(padded.attention_mask == 0, -100)
    assert_same(smol.train(), lambda m: m(**packed).loss, lambda m: m(**padded, labels=labels).loss)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_smollm2_generates(smol, cache):
    inputs = tokenizer()(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    options, steps = {"max_new_tokens": 3, "cache_implementation": cache}, []
    assert_same(smol.eval(), lambda m: steps.append(generated(m, inputs, **options)) or steps[-1])
    assert [tokenizer().decode(row.argmax()) for row in steps[0][0]] == [" Paris", " five"]
