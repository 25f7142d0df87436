"""Tiny random models of transformers, their inputs, and a comparison with eager attention."""

import copy
from unittest import mock

import torch
import transformers
from transformers import masking_utils

import seqfuse
import seqfuse.integrations.transformers
from seqfuse.tools.accuracy import cotangent, worst_error

TOKENS, WINDOW = 12, 4
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that attention is far from uniform
}
TEXT = ENCODER | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
HYBRID = DECODER | {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
VISION = ENCODER | {"image_size": 8, "patch_size": 2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
DECODERS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": WINDOW},
    "gemma2": HYBRID | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": HYBRID,
    "qwen2": HYBRID | {"use_sliding_window": True},
    "qwen3": DECODER,
    "gpt2": TEXT | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": HYBRID | EXPERTS,  # has attention sinks
    "llama4_text": DECODER
    | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 32},
    "deepseek_v3": TEXT  # has smaller heads for the values
    | {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 6}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8},
}
ENCODERS = {
    "bert": TEXT,
    "modernbert": TEXT | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "clip_text_model": TEXT | {"eos_token_id": 2},
}
OTHERS = {
    "t5": TEXT | {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "vit": VISION,
    "clip_vision_model": VISION,
    "doge": DECODER,  # computes with its mask
    "bloom": TEXT,  # has attention code of its own
}


def tiny(name, auto=None, **changes):
    """In evaluation mode, with seqfuse's attention."""
    options = (DECODERS | ENCODERS | OTHERS).get(name, {}) | changes
    config = transformers.AutoConfig.for_model(name, **options)
    auto = auto or ("AutoModelForCausalLM" if name in DECODERS else "AutoModel")
    return getattr(transformers, auto).from_config(config, attn_implementation="seqfuse").eval()


def twin(model, implementation="eager"):
    other = copy.deepcopy(model)
    other.config._attn_implementation = implementation
    for module in other.modules():  # some hold copies of the configuration
        if hasattr(module, "config"):
            module.config._attn_implementation = implementation
    return other


def batch(kind, tokens=TOKENS):
    """The inputs for two samples, and which of their tokens are real."""
    inputs = {"input_ids": torch.randint(3, 64, (2, tokens))}
    place, real = torch.arange(tokens), torch.ones(2, tokens, dtype=torch.bool)
    if kind == "packed":
        runs = [(5, 1, tokens - 6), (tokens - 2, 2)]
        positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in runs])
        return inputs | {"position_ids": positions, "use_cache": False}, real
    if kind != "plain":
        padded = {"right": place >= 7, "left": place < 5, "holes": place % 3 == 1, "ones": False}
        real[1] = ~torch.as_tensor(padded[kind])
        inputs["attention_mask"] = real.long()
    return inputs, real


def results(model, run):
    """The output of `run(model)`, and the gradient of all parameters as one vector."""
    model.zero_grad()
    out = run(model)
    if not out.requires_grad:
        return {"output": out}
    out.backward(cotangent(out))
    grads = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return {"output": out.detach(), "gradient": torch.cat(grads)}


def _float32_mask(**arguments):
    """Eager attention rounds its scores to float32, where float64's lowest value is infinite."""
    mask = masking_utils.eager_mask(**arguments | {"dtype": torch.float32})
    return mask if mask is None else mask.double()


def assert_like_eager(model, run, run_eager=None):
    """The accuracy rule, with eager attention as plain PyTorch. Returns seqfuse's records."""
    eager, run_eager = twin(model), run_eager or run
    with seqfuse.explain() as records:
        got = results(model, run)
    plain = results(eager, run_eager)
    with mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, eager=_float32_mask):
        truth = results(eager.double(), run_eager)
    assert {n: t.shape for n, t in got.items()} == {n: t.shape for n, t in plain.items()}
    error = worst_error(got, plain, truth, got["output"].dtype)
    assert error.share <= 1, error
    return records


def generated(model, inputs, **options):
    """The logits of each new token."""
    options = {"max_new_tokens": 6, "do_sample": False} | options
    out = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(out.logits)
