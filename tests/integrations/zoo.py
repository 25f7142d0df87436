"""A tiny random model of every supported class of diffusers, and its inputs.

Each function takes a variant and the grid of patches, and returns the class's arguments and the
model's inputs. An image has as many rows as the grid has frames times rows.
"""

import torch

B, HEADS, TEXT = 2, 4, 5  # the heads do not divide among three ranks
WIDTH = {"num_attention_heads": HEADS, "attention_head_dim": 12}
CHANNELS = {"in_channels": 4, "out_channels": 4}
WAN = WIDTH | CHANNELS | {"text_dim": 8, "freq_dim": 16, "ffn_dim": 16, "num_layers": 2}
FLUX = WIDTH | {
    "in_channels": 4, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8,
    "axes_dims_rope": (4, 4, 4),
}  # fmt: skip
HUNYUAN = WIDTH | CHANNELS | {
    "num_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 8, "mlp_ratio": 1,
    "rope_axes_dim": (4, 4, 4),
}  # fmt: skip
MINIMAX = WIDTH | {
    "hidden_size": 32, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 16, "in_channels": 1,
    "text_dim": 8, "freq_dim": 8, "time_embed_hidden_dim": 8, "time_embed_dim": 8,
    "rope_freq_dim": 1,
}  # fmt: skip
COGVIDEOX = CHANNELS | {
    "num_attention_heads": HEADS, "attention_head_dim": 16, "time_embed_dim": 8,
    "text_embed_dim": 8, "num_layers": 2, "max_text_seq_length": TEXT,
}  # fmt: skip
LATTE = {
    "num_attention_heads": HEADS, "attention_head_dim": 8, "in_channels": 4, "out_channels": 8,
    "num_layers": 2, "patch_size": 2, "caption_channels": 8, "cross_attention_dim": 32,
    "attention_bias": True, "activation_fn": "gelu-approximate", "norm_type": "ada_norm_single",
    "norm_elementwise_affine": False, "sample_size": 8,
}  # fmt: skip


def given(hidden_states, **others):
    usual = {"timestep": torch.tensor([10, 700]), "encoder_hidden_states": torch.randn(B, TEXT, 8)}
    return usual | {"hidden_states": hidden_states} | others


def video(t, h, w, channels=4):
    return torch.randn(B, channels, t, 2 * h, 2 * w)


def image(t, h, w):
    return torch.randn(B, 4, 2 * t * h, 2 * w)


def padded(hole=False):
    """A mask over the text, whose first sample is shorter."""
    keep = torch.ones(B, TEXT, dtype=torch.bool)
    keep[0, 3:] = False
    keep[1, 1] = not hole
    return keep


def positions(*grid):
    return torch.cartesian_prod(*(torch.arange(float(size)) for size in grid))


def residuals(tokens, count=1):
    return [torch.randn(B, tokens, HEADS * 12) for _ in range(count)]


def wan(variant, t, h, w):
    options, inputs = WAN | {"rope_max_seq_len": 16}, given(video(t, h, w))
    if "image" in variant:
        options |= {"image_dim": 6, "added_kv_proj_dim": HEADS * 12}
        inputs["encoder_hidden_states"] = torch.randn(B, 512, 8)
        inputs["encoder_hidden_states_image"] = torch.randn(B, 3, 6)
    if "first and last" in variant:
        options["pos_embed_seq_len"] = 6
        inputs["encoder_hidden_states_image"] = torch.randn(2 * B, 3, 6)
    if "image" in variant and "spread" in variant:
        # Otherwise the 512 values differ little beside their bias, and the gradient of the keys'
        # bias cancels so far that its error, ours or diffusers', is mostly luck.
        for name in ("encoder_hidden_states", "encoder_hidden_states_image"):
            inputs[name] *= 3
    if "per token" in variant:
        inputs["timestep"] = torch.randint(1000, (B, t * h * w))
    if "one column" in variant:
        inputs["timestep"] = torch.tensor([[10], [700]])
    return options, inputs


def vace(variant, t, h, w):
    options, inputs = wan(variant, t, h, w)
    control = video(1 if "short" in variant else t, h, w, 6)
    options |= {"vace_layers": [0, 1], "vace_in_channels": 6}
    return options, inputs | {"control_hidden_states": control}


def animate(variant, t, h, w):
    options, inputs = wan(variant, t, h, w)
    options |= {
        "in_channels": 12, "latent_channels": 4, "image_dim": None, "motion_encoder_size": 4,
        "motion_encoder_channel_sizes": {"4": 4}, "motion_style_dim": 4, "motion_dim": 4,
        "motion_encoder_dim": 8, "face_encoder_hidden_dim": 8, "face_encoder_num_heads": 2,
        "inject_face_latents_blocks": 1,
    }  # fmt: skip
    faces = torch.randn(B, 3, 4 * (t - 1), 4, 4)
    more = {"pose_hidden_states": video(t - 1, h, w), "face_pixel_values": faces}
    return options, inputs | more | {"hidden_states": video(t, h, w, 12)}


def skyreels(variant, t, h, w):
    options, inputs = wan(variant, t, h, w)
    if "forcing" in variant:
        inputs |= {"timestep": torch.randint(1000, (B, t)), "enable_diffusion_forcing": True}
    return options | {"num_frame_per_block": 2 if "causal" in variant else 1}, inputs


def helios(variant, t, h, w):
    options = WAN | {"rope_dim": (4, 4, 4), "has_multi_term_memory_patch": "history" in variant}
    inputs = given(video(t, h, w))
    if "history" in variant:
        options["is_amplify_history"] = True
        inputs["latents_history_short"] = video(2, h, w)
        inputs["indices_latents_history_short"] = torch.arange(2).expand(B, -1)
    return options, inputs


def ltx(variant, t, h, w):
    options = WIDTH | CHANNELS | {"cross_attention_dim": 48, "num_layers": 2, "caption_channels": 8}
    inputs = given(torch.randn(B, t * h * w, 4), encoder_attention_mask=padded())
    if "per token" in variant:
        inputs["timestep"] = torch.randint(1000, (B, t * h * w))
    if "coordinates" in variant:
        return options, inputs | {"video_coords": positions(t, h, w).T.expand(B, -1, -1)}
    return options, inputs | {"num_frames": t, "height": h, "width": w}


def ltx2(variant, t, h, w):
    options, inputs = ltx(variant, t, h, w)
    options |= {
        "audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2,
        "audio_attention_head_dim": 8, "audio_cross_attention_dim": 16,
        "rope_type": "split" if "split" in variant else "interleaved",
        "gated_attn": "gated" in variant, "perturbed_attn": "perturbed" in variant,
    }  # fmt: skip
    inputs |= {
        "audio_hidden_states": torch.randn(B, 3, 4), "audio_num_frames": 3,
        "audio_encoder_hidden_states": torch.randn(B, TEXT, 8),
    }  # fmt: skip
    if "per token" in variant:
        inputs["audio_timestep"] = torch.tensor([10, 700])
    if "perturbed" in variant:
        inputs["spatio_temporal_guidance_blocks"] = [0]
    if "mask" in variant:
        inputs["video_self_attention_mask"] = torch.rand(B, t * h * w, t * h * w) < 0.9
    return options, inputs


def like_flux(variant, t, h, w):
    inputs = given(torch.randn(B, t * h * w, 4), timestep=torch.tensor([0.1, 0.7]))
    inputs |= {"img_ids": positions(1, t * h, w), "txt_ids": torch.zeros(TEXT, 3)}
    if "controlnet" in variant:
        inputs["controlnet_block_samples"] = residuals(t * h * w)
        inputs["controlnet_single_block_samples"] = residuals(t * h * w)
    return dict(FLUX), inputs


def flux(variant, t, h, w):
    options, inputs = like_flux(variant, t, h, w)
    return options | {"pooled_projection_dim": 8}, inputs | {
        "pooled_projections": torch.randn(B, 8)
    }


def flux2(variant, t, h, w):
    options, inputs = like_flux(variant, t, h, w)
    options |= {"timestep_guidance_channels": 8, "guidance_embeds": False, "mlp_ratio": 1}
    return options, inputs


def chroma(variant, t, h, w):
    options, inputs = like_flux(variant, t, h, w)
    options |= {"approximator_num_channels": 8, "approximator_hidden_dim": 8}
    keep = torch.cat([padded(), torch.ones(B, t * h * w, dtype=torch.bool)], 1)
    return options | {"approximator_layers": 1}, inputs | {"attention_mask": keep}


def ovis(variant, t, h, w):
    options, inputs = like_flux(variant, t, h, w)
    return options | {"out_channels": 4}, inputs


def qwen(variant, t, h, w):
    options = WIDTH | {"in_channels": 4, "out_channels": 1, "num_layers": 2}
    options |= {"joint_attention_dim": 8, "axes_dims_rope": (4, 4, 4)}
    shapes, tokens = [(1, t * h, w)], t * h * w
    if "edit" in variant:
        options["zero_cond_t"] = True
        shapes, tokens = [*shapes, (1, 2, 2)], tokens + 4
    inputs = given(torch.randn(B, tokens, 4), timestep=torch.tensor([0.1, 0.7]))
    if "controlnet" in variant:
        inputs["controlnet_block_samples"] = residuals(tokens)
    return options, inputs | {
        "encoder_hidden_states_mask": padded(True),
        "img_shapes": [shapes] * B,
    }


def hunyuan(variant, t, h, w):
    options = HUNYUAN | {"num_single_layers": 1, "pooled_projection_dim": 8}
    if "token replace" in variant:
        options["image_condition_type"] = "token_replace"
    inputs = given(video(t, h, w), encoder_attention_mask=padded())
    more = {"pooled_projections": torch.randn(B, 8), "guidance": torch.tensor([3.0, 5.0])}
    return options, inputs | more


def framepack(variant, t, h, w):
    options, inputs = hunyuan(variant, t, h, w)
    options |= {"has_image_proj": True, "image_proj_dim": 6, "has_clean_x_embedder": True}
    inputs |= {"image_embeds": torch.randn(B, 2, 6), "indices_latents": torch.arange(t)}
    for name, frames in (("clean", 1), ("history_2x", 2), ("history_4x", 4)):
        inputs[f"latents_{name}"] = video(frames, h, w)
        inputs[f"indices_latents_{name}"] = torch.arange(frames)
    return options, inputs


def hunyuan15(variant, t, h, w):
    options = HUNYUAN | {"num_layers": 2, "text_embed_2_dim": 6, "image_embed_dim": 6}
    inputs = given(torch.randn(B, 4, t, h, w), encoder_attention_mask=padded())
    inputs["timestep"] = inputs["timestep"].float()
    return options, inputs | {
        "encoder_hidden_states_2": torch.randn(B, TEXT, 6), "image_embeds": torch.randn(B, 2, 6),
        "encoder_attention_mask_2": padded(True),
    }  # fmt: skip


def hunyuan_image(variant, t, h, w):
    options = HUNYUAN | {"num_single_layers": 1, "rope_axes_dim": (6, 6)}
    return options, given(
        torch.randn(B, 4, t * h, w),
        encoder_attention_mask=padded(True),
        timestep=1000 * torch.rand(B),
    )


def pan2(variant, t, h, w):
    ratios = {"context_mlp_ratio": 1, "refiner_mlp_ratio": 1}
    return HUNYUAN | ratios | {"num_layers": 2}, given(video(t, h, w))


def minimax_image(variant, t, h, w, audio=0):
    tokens = t * h * w
    tags = torch.tensor([1] * TEXT + [2] * audio + [0] * tokens)
    inputs = given(torch.randn(B, tokens, 4), timestep=torch.tensor([0.1, 0.7]), token_tags=tags)
    inputs |= {"timestep_indices": torch.randint(2, tags.shape), "text_indices": torch.arange(TEXT)}
    inputs["position_ids"] = torch.rand(len(tags), 3)
    own = torch.arange(TEXT + audio, len(tags))
    if audio:
        return MINIMAX | {"audio_in_channels": 2}, inputs | {"video_indices": own}
    return MINIMAX | {"num_pdd_heads": 2}, inputs | {"image_indices": own, "pdd_step_index": 1}


def minimax(variant, t, h, w):
    options, inputs = minimax_image(variant, t, h, w, audio=3)
    audio = {"audio_hidden_states": torch.randn(B, 3, 2), "audio_indices": torch.arange(3) + TEXT}
    return options, inputs | audio


def mochi(variant, t, h, w):
    options = WIDTH | {"num_layers": 2, "pooled_projection_dim": 16, "in_channels": 4}
    options |= {"text_embed_dim": 8, "time_embed_dim": 8, "max_sequence_length": TEXT}
    return options, given(video(t, h, w), encoder_attention_mask=padded(True))


def cosmos(variant, t, h, w):
    options = WIDTH | CHANNELS | {
        "num_layers": 2, "mlp_ratio": 1, "text_embed_dim": 8, "adaln_lora_dim": 4,
        "max_size": (8, 16, 16), "concat_padding_mask": False, "controlnet_block_every_n": 1,
    }  # fmt: skip
    inputs = given(video(t, h, w), attention_mask=padded(), timestep=torch.tensor([0.1, 0.7]))
    if "per frame" in variant:
        inputs["timestep"] = torch.rand(B, 1, t, 1, 1)
    if "controlnet" in variant:
        inputs["block_controlnet_hidden_states"] = residuals(t * h * w, 2)
    return options, inputs


def sd3(variant, t, h, w):
    options = WIDTH | CHANNELS | {
        "num_layers": 2, "joint_attention_dim": 8, "caption_projection_dim": 48, "sample_size": 16,
        "pooled_projection_dim": 8, "pos_embed_max_size": 12,
    }  # fmt: skip
    if "3.5" in variant:
        options |= {"dual_attention_layers": (0,), "qk_norm": "rms_norm"}
    inputs = given(image(t, h, w), pooled_projections=torch.randn(B, 8))
    if "controlnet" in variant:
        inputs["block_controlnet_hidden_states"] = residuals(t * h * w)
    return options, inputs


def z_image(variant, t, h, w):
    options = {
        "in_channels": 4, "dim": 48, "n_layers": 1, "n_refiner_layers": 1, "n_heads": HEADS,
        "n_kv_heads": HEADS, "cap_feat_dim": 8, "axes_dims": [4, 4, 4], "axes_lens": [128, 16, 16],
    }  # fmt: skip
    images, texts = list(video(1, t * h, w)), [torch.randn(TEXT, 8), torch.randn(35, 8)]
    inputs = {"x": images, "t": torch.tensor([0.1, 0.7]), "cap_feats": texts}
    if "two sizes" in variant:
        images[0] = torch.randn(4, 1, 12, 12)
    if "controlnet" in variant:
        inputs["controlnet_block_samples"] = {0: residuals(-(-t * h * w // 32) * 32 + 64)[0]}
    if "omni" in variant:
        inputs["x"] = [[torch.randn(4, 1, 4, 4), each] for each in images]
        inputs["cap_feats"] = [[text, text] for text in texts]
        inputs |= {"image_noise_mask": [[0, 1]] * B, "siglip_feats": [None] * B}
    return options, inputs


def pixart(variant, t, h, w):
    options = LATTE | {"use_additional_conditions": False}
    inputs = given(image(t, h, w), encoder_attention_mask=padded())
    if "mask" in variant:
        inputs["attention_mask"] = torch.arange(t * h * w).expand(B, -1) != 1
    return options, inputs


def dit(variant, t, h, w):
    side = 2 * round((t * h * w) ** 0.5)  # it takes only squares
    inputs = {"hidden_states": torch.randn(B, 4, side, side), "class_labels": torch.tensor([1, 2])}
    options = WIDTH | {"num_layers": 2, "sample_size": 8, "num_embeds_ada_norm": 4}
    return options, inputs | {"timestep": torch.tensor([10, 700])}


def cogvideox(variant, t, h, w):
    depth = 2 if "1.5" in variant else 1
    options = COGVIDEOX | {"sample_height": 2 * h, "sample_width": 2 * w}
    options["sample_frames"] = 4 * t * depth - 3
    inputs, tokens = given(torch.randn(B, t * depth, 4, 2 * h, 2 * w)), t * h * w
    if "rotary" in variant:
        options["use_rotary_positional_embeddings"] = True
        angles = (6 * torch.rand(tokens, 8)).repeat_interleave(2, -1)
        inputs["image_rotary_emb"] = angles.cos(), angles.sin()
    if "learned" in variant:
        options["use_learned_positional_embeddings"] = True
    if "1.5" in variant:
        options |= {"patch_size_t": 2, "patch_bias": False, "ofs_embed_dim": 8}
        inputs["ofs"] = torch.tensor([2.0])
    if "mask" in variant:
        keep = torch.ones(B, 1, TEXT + tokens, dtype=torch.bool)
        keep[0, :, 2:TEXT] = keep[1, :, -1] = False
        inputs["attention_kwargs"] = {"attention_mask": keep}
    return options, inputs


def consisid(variant, t, h, w):
    options, inputs = cogvideox("rotary", t, h, w)
    options |= {
        "is_train_face": True, "cross_attn_dim_head": 4, "cross_attn_num_heads": 2, "LFE_id_dim": 4,
        "LFE_vit_dim": 8, "LFE_depth": 1, "LFE_dim_head": 4, "LFE_num_heads": 2, "LFE_ff_mult": 1,
        "LFE_num_id_token": 1, "LFE_num_querie": 3, "LFE_output_dim": 42, "LFE_num_scale": 1,
    }  # fmt: skip
    return options, inputs | {"id_cond": torch.randn(B, 4), "id_vit_hidden": [torch.randn(B, 2, 8)]}


def latte(variant, t, h, w):
    inputs = given(video(t, h, w))
    keep = torch.rand(B * t, h * w if "per patch" in variant else 1, TEXT) < 0.6
    keep[..., 0] = True
    if "mask" in variant:
        inputs["encoder_attention_mask"] = keep if "boolean" in variant else -10000.0 * ~keep
    if "no temporal" in variant:
        inputs["enable_temporal_attentions"] = False
    return LATTE | {"attention_bias": "no bias" not in variant, "video_length": t}, inputs


def allegro(variant, t, h, w):
    options = WIDTH | {"num_layers": 2, "cross_attention_dim": 48, "caption_channels": 8}
    angles = 6 * torch.rand(3, 8, 4)
    tables = tuple((each.cos(), each.sin()) for each in angles)
    rope = tables, tuple(positions(t, h, w).long().T[:, None])
    inputs = given(video(t, h, w), encoder_attention_mask=padded(), image_rotary_emb=rope)
    if "mask" in variant:
        inputs["attention_mask"] = (torch.arange(2 * w) > 1).expand(B, t, 2 * h, -1)
    return options | {"sample_height": 8, "sample_width": 8}, inputs


def easyanimate(variant, t, h, w):
    options = CHANNELS | {
        "num_attention_heads": HEADS, "attention_head_dim": 16, "patch_size": 2, "num_layers": 2,
        "mmdit_layers": 1, "time_embed_dim": 8, "text_embed_dim": 8,
    }  # fmt: skip
    return options, given(video(t, h, w))


def auraflow(variant, t, h, w):
    options = WIDTH | {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "joint_attention_dim": 8}
    options |= {"caption_projection_dim": 48, "pos_embed_max_size": 144}
    return options, given(image(t, h, w))


def cogview4(variant, t, h, w):
    options = CHANNELS | {
        "num_attention_heads": HEADS, "attention_head_dim": 8, "num_layers": 2, "text_embed_dim": 8,
        "time_embed_dim": 8, "condition_dim": 4,
    }  # fmt: skip
    sizes = dict.fromkeys(["original_size", "target_size", "crop_coords"], torch.ones(B, 2))
    return options, given(image(t, h, w), **sizes)


def krea2(variant, t, h, w):
    options = WIDTH | {
        "in_channels": 4, "num_layers": 2, "num_key_value_heads": 2, "intermediate_size": 16,
        "timestep_embed_dim": 8, "text_hidden_dim": 8, "num_text_layers": 2,
        "text_num_attention_heads": 2, "text_num_key_value_heads": 2, "text_intermediate_size": 8,
        "num_layerwise_text_blocks": 0, "num_refiner_text_blocks": 1, "axes_dims_rope": (4, 4, 4),
    }  # fmt: skip
    inputs = given(torch.randn(B, t * h * w, 4), encoder_attention_mask=padded(True))
    inputs |= {"encoder_hidden_states": torch.randn(B, TEXT, 2, 8), "timestep": torch.rand(B)}
    ids = torch.cat([torch.zeros(TEXT, 3), positions(1, t * h, w)])
    return options, inputs | {"position_ids": ids}


def joyimage(variant, t, h, w):
    options = {"in_channels": 4, "hidden_size": 48, "num_attention_heads": HEADS, "text_dim": 8}
    options |= {"mlp_width_ratio": 1, "num_layers": 2, "rope_dim_list": [4, 4, 4]}
    return options | {"rope_type": "mrope"}, given(video(t, h, w))


# For each short name: the class, and its function.
ZOO = {
    "allegro": ("AllegroTransformer3DModel", allegro),
    "animate": ("WanAnimateTransformer3DModel", animate),
    "auraflow": ("AuraFlowTransformer2DModel", auraflow),
    "bria": ("BriaTransformer2DModel", like_flux),
    "chroma": ("ChromaTransformer2DModel", chroma),
    "chronoedit": ("ChronoEditTransformer3DModel", wan),
    "cogvideox": ("CogVideoXTransformer3DModel", cogvideox),
    "cogview4": ("CogView4Transformer2DModel", cogview4),
    "consisid": ("ConsisIDTransformer3DModel", consisid),
    "cosmos": ("CosmosTransformer3DModel", cosmos),
    "dit": ("DiTTransformer2DModel", dit),
    "easyanimate": ("EasyAnimateTransformer3DModel", easyanimate),
    "flux": ("FluxTransformer2DModel", flux),
    "flux2": ("Flux2Transformer2DModel", flux2),
    "framepack": ("HunyuanVideoFramepackTransformer3DModel", framepack),
    "helios": ("HeliosTransformer3DModel", helios),
    "hunyuan": ("HunyuanVideoTransformer3DModel", hunyuan),
    "hunyuan15": ("HunyuanVideo15Transformer3DModel", hunyuan15),
    "hunyuan image": ("HunyuanImageTransformer2DModel", hunyuan_image),
    "joyimage": ("JoyImageEditTransformer3DModel", joyimage),
    "krea2": ("Krea2Transformer2DModel", krea2),
    "latte": ("LatteTransformer3DModel", latte),
    "longcat": ("LongCatImageTransformer2DModel", like_flux),
    "ltx": ("LTXVideoTransformer3DModel", ltx),
    "ltx2": ("LTX2VideoTransformer3DModel", ltx2),
    "minimax": ("MiniMaxH3Transformer3DModel", minimax),
    "minimax image": ("MiniMaxH3ImageTransformer2DModel", minimax_image),
    "mochi": ("MochiTransformer3DModel", mochi),
    "ovis": ("OvisImageTransformer2DModel", ovis),
    "pan2": ("PAN2Transformer3DModel", pan2),
    "pixart": ("PixArtTransformer2DModel", pixart),
    "qwen": ("QwenImageTransformer2DModel", qwen),
    "sd3": ("SD3Transformer2DModel", sd3),
    "skyreels": ("SkyReelsV2Transformer3DModel", skyreels),
    "vace": ("WanVACETransformer3DModel", vace),
    "wan": ("WanTransformer3DModel", wan),
    "z image": ("ZImageTransformer2DModel", z_image),
}
