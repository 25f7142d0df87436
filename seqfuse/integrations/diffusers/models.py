"""The plan of each supported class of diffusers, by its name. `plan.py` explains the fields."""

from dataclasses import replace

from seqfuse.integrations.diffusers import adjustments, fusions, grids
from seqfuse.integrations.diffusers.per_token import first_tokens, last_tokens, rows_by_token
from seqfuse.integrations.diffusers.plan import Blocks, ModelPlan

TOKENS = "B L C"
TIMESTEP = {"": {"timestep": "B L"}}  # a timestep for each token
CONTROLNET = {"controlnet_block_samples": TOKENS, "controlnet_single_block_samples": TOKENS}


def _and_single(blocks: Blocks, **changes: str) -> tuple[Blocks, Blocks]:
    """Two-stream `blocks`, and the single-stream ones that follow them."""
    return blocks, replace(blocks, name="single_transformer_blocks", **changes)  # type: ignore[arg-type]


WAN = Blocks("blocks", ("attn1",), "rotary_emb", "1 L 1 D", fusions.WAN)
VACE = replace(
    WAN, name="vace_blocks", stream="control_hidden_states", per_token={"hidden_states": TOKENS}
)
HELIOS = Blocks(
    "blocks",
    ("attn1",),
    "rotary_emb",
    "B L D",
    per_token={"temb": "B L 6 C", "original_context_length": last_tokens},
)
LTX = Blocks("transformer_blocks", ("attn1",), "image_rotary_emb", "... L D", fusions.LTX)
LTX2 = replace(
    LTX,
    carrier="video_rotary_emb",
    per_token={"ca_video_rotary_emb": "... L D"},
    readers={"video_to_audio_attn": "v2a_cross_attention_mask"},
    skip_flag="all_perturbed",
)
JOINT = Blocks("transformer_blocks", ("attn",), "image_rotary_emb", "L D")
FLUX = _and_single(replace(JOINT, fusion=fusions.FLUX))
QWEN_IMAGE = replace(
    JOINT, rope=("L D", None), fusion=fusions.QWEN_IMAGE, per_token={"modulate_index": "B L"}
)
HUNYUAN_VIDEO = _and_single(
    replace(
        JOINT,
        carrier="freqs_cis",
        fusion=fusions.HUNYUAN_VIDEO,
        per_token={"num_tokens": first_tokens},
    ),
    carrier="image_rotary_emb",
)
HUNYUAN_VIDEO_15 = replace(
    JOINT, carrier="freqs_cis", fusion=fusions.HUNYUAN_VIDEO_15, square_mask=True
)
MINIMAX = replace(JOINT, carrier="rotary_emb", per_token={"adaln_indices": "L"})
VIDEO = Blocks("transformer_blocks", ("attn1",), "image_rotary_emb", "L D")
COGVIDEOX = ModelPlan((replace(VIDEO, fusion=fusions.COGVIDEOX),), grids.frames_first)
COSMOS_TIME = {"embedded_timestep": TOKENS, "temb": TOKENS}
COSMOS = replace(
    VIDEO, per_token=COSMOS_TIME | {"extra_pos_emb": TOKENS, "controlnet_residual": TOKENS}
)
PLAIN = Blocks(
    "transformer_blocks",
    ("attn1",),
    "attention_mask",
    fusion=fusions.PLAIN,
    per_token={"encoder_attention_mask": "B L K"},
)
TEMPORAL = replace(
    PLAIN, name="temporal_transformer_blocks", per_token={"timestep": rows_by_token}, whole=True
)
SD3 = Blocks(
    "transformer_blocks",
    ("attn", "attn2"),
    "joint_attention_kwargs.attention_mask",
    fusion=fusions.SD3,
)
AURAFLOW = Blocks("joint_transformer_blocks", ("attn",), "attention_kwargs.attention_mask")
Z_IMAGE = Blocks(
    "layers", ("attention",), "freqs_cis", "B L D", per_token={"noise_mask": "B L"}, stream="x"
)

PLANS = {
    "AllegroTransformer3DModel": ModelPlan(
        (replace(VIDEO, rope=(None, "B L"), per_token={"encoder_attention_mask": "B L K"}),),
        grids.patches,
        adjust=adjustments.allegro,
    ),
    "AuraFlowTransformer2DModel": ModelPlan(_and_single(AURAFLOW), grids.patches),
    "BriaTransformer2DModel": ModelPlan(FLUX, grids.from_ids, per_token={"": CONTROLNET}),
    "ChromaTransformer2DModel": ModelPlan(FLUX, grids.from_ids, per_token={"": CONTROLNET}),
    "ChronoEditTransformer3DModel": ModelPlan((WAN,), grids.patches, per_token=TIMESTEP),
    "CogVideoXTransformer3DModel": COGVIDEOX,
    "CogView4Transformer2DModel": ModelPlan((VIDEO,), grids.patches),
    "ConsisIDTransformer3DModel": COGVIDEOX,
    "CosmosTransformer3DModel": ModelPlan(
        (COSMOS,), grids.patches, per_token={"norm_out": COSMOS_TIME}
    ),
    "DiTTransformer2DModel": ModelPlan((PLAIN,), grids.patches, ("proj_out_2",)),
    "EasyAnimateTransformer3DModel": ModelPlan((VIDEO,), grids.patches),
    "Flux2Transformer2DModel": ModelPlan(FLUX, grids.from_ids, refuses=("kv_cache_mode",)),
    "FluxTransformer2DModel": ModelPlan(FLUX, grids.from_ids, per_token={"": CONTROLNET}),
    "HeliosTransformer3DModel": ModelPlan((HELIOS,), grids.patches, gather=()),
    "HunyuanImageTransformer2DModel": ModelPlan(
        _and_single(replace(JOINT, fusion=fusions.HUNYUAN_IMAGE)), grids.patches, text_first=False
    ),
    "HunyuanVideo15Transformer3DModel": ModelPlan(
        (HUNYUAN_VIDEO_15,), grids.patches, text_first=False
    ),
    "HunyuanVideoFramepackTransformer3DModel": ModelPlan(
        HUNYUAN_VIDEO, None, gather=(), text_first=False
    ),
    "HunyuanVideoTransformer3DModel": ModelPlan(HUNYUAN_VIDEO, grids.patches, text_first=False),
    "JoyImageEditTransformer3DModel": ModelPlan(
        (replace(JOINT, name="double_blocks", rope=("L D", None)),), grids.patches, text_first=False
    ),
    "Krea2Transformer2DModel": ModelPlan(
        (JOINT,), grids.from_position_ids, ("final_layer",), tokens=grids.flat
    ),
    "LTX2VideoTransformer3DModel": ModelPlan(
        (LTX2,), grids.from_sizes, per_token=TIMESTEP, adjust=adjustments.ltx2
    ),
    "LTXVideoTransformer3DModel": ModelPlan((LTX,), grids.from_sizes, per_token=TIMESTEP),
    "LatteTransformer3DModel": ModelPlan((replace(PLAIN, frames=True), TEMPORAL), grids.one_frame),
    "LongCatImageTransformer2DModel": ModelPlan(FLUX, grids.from_ids),
    "MiniMaxH3ImageTransformer2DModel": ModelPlan(
        (MINIMAX,), None, ("pdd_proj_out.*",), {"norm_out": {"timestep_indices": "L"}}
    ),
    "MiniMaxH3Transformer3DModel": ModelPlan(
        (MINIMAX,), None, ("proj_out", "audio_proj_out"), {"norm_out": {"timestep_indices": "L"}}
    ),
    "MochiTransformer3DModel": ModelPlan(
        (replace(VIDEO, rope="L H D"),), grids.patches, text_first=False
    ),
    "OvisImageTransformer2DModel": ModelPlan(FLUX, grids.from_ids),
    "PAN2Transformer3DModel": ModelPlan(
        (replace(JOINT, carrier="rotary_emb", fusion=fusions.FLUX),),
        grids.patches,
        text_first=False,
    ),
    "PixArtTransformer2DModel": ModelPlan((PLAIN,), grids.patches),
    "QwenImageTransformer2DModel": ModelPlan(
        (QWEN_IMAGE,), grids.from_shapes, per_token={"": {"controlnet_block_samples": TOKENS}}
    ),
    "SD3Transformer2DModel": ModelPlan(
        (SD3,),
        grids.patches,
        per_token={"": {"block_controlnet_hidden_states": TOKENS}},
        text_first=False,
    ),
    "SkyReelsV2Transformer3DModel": ModelPlan(
        (replace(WAN, per_token={"temb": "B 6 L C"}),), grids.patches, adjust=adjustments.skyreels
    ),
    "WanAnimateTransformer3DModel": ModelPlan(
        (WAN,), grids.patches, adjust=adjustments.wan_animate
    ),
    "WanTransformer3DModel": ModelPlan((WAN,), grids.patches, per_token=TIMESTEP),
    "WanVACETransformer3DModel": ModelPlan((VACE, WAN), grids.patches),
    "ZImageTransformer2DModel": ModelPlan(
        (replace(Z_IMAGE, name="noise_refiner", gathers=True), Z_IMAGE),
        grids.from_images,
        ("all_final_layer.*",),
        {"": {"controlnet_block_samples": TOKENS}, "all_final_layer.*": {"noise_mask": "B L"}},
        text_first=False,
        tokens=grids.equal_images,
    ),
}
