"""The presets of `seqfuse plan` beside diffusers' own classes, built on the meta device."""

import inspect
import math
import re

import pytest
import torch

from seqfuse.tools.models import MODELS

pytestmark = pytest.mark.slow  # importing diffusers takes longer than all the cases

COG_5B = {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True}
# Each model's family, and where its released configuration leaves the class's defaults.
RELEASED = {
    "wan2.1-1.3b": ("Wan", {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}),
    "wan2.1-14b": ("Wan", {}),
    "wan2.1-i2v-14b": ("Wan", {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}),
    "wan2.2-5b": (
        "Wan",
        {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30}
        | {"in_channels": 48, "out_channels": 48},
    ),
    "wan2.2-14b": ("Wan", {}),
    "hunyuanvideo": ("HunyuanVideo", {}),
    "hunyuanvideo-1.5": ("HunyuanVideo15", {}),
    "cogvideox-2b": ("CogVideoX", {}),
    "cogvideox-5b": ("CogVideoX", COG_5B),
    "cogvideox1.5-5b": ("CogVideoX", COG_5B | {"patch_size_t": 2, "patch_bias": False}),
    "ltx-video-2b": ("LTXVideo", {}),
    "ltx-video-13b": (
        "LTXVideo",
        {"attention_head_dim": 128, "num_layers": 48, "cross_attention_dim": 4096},
    ),
    "mochi-1": ("Mochi", {}),
    "flux.1-dev": ("Flux", {"guidance_embeds": True}),
    "flux.1-schnell": ("Flux", {}),
    "flux.2-dev": ("Flux2", {}),
    "qwen-image": ("QwenImage", {}),
}
CROSS_ATTENTION = "Wan", "LTXVideo"


def transformer(name):
    import diffusers

    (family, changes), axes = RELEASED[name], len(MODELS[name].patch)
    with torch.device("meta"):
        return getattr(diffusers, f"{family}Transformer{axes}DModel")(**changes)


@pytest.mark.parametrize("name", MODELS)
def test_a_preset_has_the_sizes_of_its_transformer(name):
    model, built = MODELS[name], transformer(name)
    config = built.config
    assert model.parameters == sum(parameter.numel() for parameter in built.parameters())
    assert (model.heads, model.head_dim) == (config.num_attention_heads, config.attention_head_dim)
    assert model.layers == config.num_layers + config.get("num_single_layers", 0)
    assert model.longest_axis == config.get("rope_max_seq_len")
    block = (built.blocks if hasattr(built, "blocks") else built.transformer_blocks)[0]
    (forward,) = (own for key, own in block.named_children() if key in ("ffn", "ff", "img_mlp"))
    linears = [child for child in forward.modules() if isinstance(child, torch.nn.Linear)]
    assert model.feed_forward == linears[-1].in_features
    if not model.makes_video:  # the pipeline packs the latents of a patch into channels
        assert math.prod(model.patch) * (32 if name == "flux.2-dev" else 16) == config.in_channels
    elif isinstance(patch := config.patch_size, int):
        assert model.patch == (config.get("patch_size_t") or 1, patch, patch)
    else:
        assert model.patch == tuple(patch)


# The VAE of wan2.2-5b is not its class's default.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "wan2.2-5b"])
def test_a_preset_has_the_compression_and_the_text_of_its_pipeline(name):
    import diffusers

    model, family = MODELS[name], RELEASED[name][0]
    kind = getattr(diffusers, family.replace("LTXVideo", "LTX") + "Pipeline")
    pipeline = kind.__new__(kind)
    parts = dict.fromkeys(list(inspect.signature(kind.__init__).parameters)[1:])
    if family == "HunyuanVideo15":  # it cannot do without its VAE
        with torch.device("meta"):
            parts["vae"] = diffusers.AutoencoderKLHunyuanVideo15()
    pipeline.__init__(**parts)
    factors = {key: n for key, n in vars(pipeline).items() if re.match("vae_(?!scaling)", key)}
    frames = [n for key, n in factors.items() if "temporal" in key]
    (space,) = (n for key, n in factors.items() if "temporal" not in key)
    assert model.compression == (*frames, space, space)

    if family == "HunyuanVideo15":
        lengths = pipeline.tokenizer_max_length, pipeline.tokenizer_2_max_length
        text = sum(lengths) + pipeline.vision_num_semantic_tokens
    else:
        text = inspect.signature(kind.__call__).parameters["max_sequence_length"].default
    assert model.text == (0 if family in CROSS_ATTENTION else text)
