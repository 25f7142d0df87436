"""diffusers' own pipelines give the same latents once their transformer is parallel.

Wan's is the example's, in `tests/test_wan_video.py`.
"""

import pytest
import torch

from seqfuse.integrations.diffusers import parallelize
from tests.integrations.models import build
from tests.integrations.zoo import TEXT
from tests.support import DEVICE
from tests.support.ranks import on_ranks


def _cogvideox():
    from diffusers import AutoencoderKLCogVideoX, CogVideoXDDIMScheduler, CogVideoXPipeline

    vae = AutoencoderKLCogVideoX(block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2)
    transformer = build("cogvideox: rotary")[0]
    return CogVideoXPipeline(None, None, vae, transformer, CogVideoXDDIMScheduler()), {}


def _latte():
    from diffusers import AutoencoderKL, DDIMScheduler, LattePipeline

    pipe = LattePipeline(None, None, AutoencoderKL(), build("latte")[0], DDIMScheduler())
    options = {"negative_prompt": None, "clean_caption": False, "mask_feature": False}
    return pipe, options | {"video_length": 2, "height": 8, "width": 8}


def _same_latents(make):
    pipe, options = make()
    pipe.to(DEVICE).set_progress_bar_config(disable=True)
    text = torch.randn(2, 1, TEXT, 8).to(DEVICE)
    options |= {"prompt_embeds": text[0], "negative_prompt_embeds": text[1]}

    def latents():
        generator = torch.Generator().manual_seed(0)
        return pipe(**options, num_inference_steps=2, generator=generator, output_type="latent")[0]

    expected = latents()
    parallelize(pipe.transformer)
    assert (latents() - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("make", [_cogvideox, _latte])
def test_a_pipeline_runs_unchanged(make):
    on_ranks(3, _same_latents, make)


def _with_an_adapter(name):
    from peft import LoraConfig

    model, inputs = build(name)
    targets = ["to_q", "to_out.0", "proj_out"]
    model.add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    scaled = inputs | {"attention_kwargs": {"scale": 0.3}}
    expected = model(**scaled).sample
    parallelize(model)
    torch.testing.assert_close(model(**scaled).sample, expected)
    assert not torch.allclose(model(**inputs).sample, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_a_pipeline_can_scale_an_adapter(name):
    on_ranks(3, _with_an_adapter, name)
