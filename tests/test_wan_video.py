"""The example with a `WanPipeline`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.ranks import on_ranks

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "wan_video.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def _main(*options):
    """On a pool's ranks, whose group exists already and is used again."""
    with (
        mock.patch("sys.argv", [EXAMPLE, *options]),
        mock.patch("torch.distributed.init_process_group"),
        mock.patch("torch.distributed.destroy_process_group"),
        mock.patch("diffusers.utils.import_utils.is_imageio_available", return_value=True),
        mock.patch("diffusers.utils.export_to_video") as export,
    ):
        status = runpy.run_path(EXAMPLE)["main"]()
    return status, [(call.args[0].shape, call.args[1]) for call in export.call_args_list]


def test_the_latents_match_one_rank_and_only_the_first_saves(tmp_path):
    outcomes = on_ranks(3, _main, "--latents", f"{tmp_path}/latents.pt", "--video", "out.mp4")
    assert outcomes == [(0, [((9, 48, 80, 3), "out.mp4")]), (0, []), (0, [])]
    assert torch.load(tmp_path / "latents.pt").shape == (1, 16, 3, 6, 10)


def _sparse(folder):
    """The latents without a pattern, and with one after 3 and after 1 of the 4 steps."""
    latents = []
    for options in ([], *(["--sparse", "1,3,3", "--dense-steps", n] for n in "31")):
        assert _main("--latents", f"{folder}/latents.pt", *options)[0] == 0
        latents.append(torch.load(f"{folder}/latents.pt"))
        torch.distributed.barrier()
    return [(each - latents[0]).norm().item() for each in latents[1:]]


@pytest.mark.more
def test_the_sparse_option_keeps_its_first_steps_dense(tmp_path):
    late, early = on_ranks(3, _sparse, tmp_path)[0]
    assert 1e-4 < late < early


def _save_two_stage_pipeline(folder):
    """Laid out as Wan 2.2 is released, with a timestep for each token too."""
    from diffusers import WanPipeline
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    parts = runpy.run_path(EXAMPLE)["tiny_pipeline"]().components
    words = ["<pad>", "</s>", "<unk>", "▁", "▁heron"]
    config = UMT5Config(
        vocab_size=len(words), d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    parts["tokenizer"] = T5Tokenizer(vocab=[(word, -1.0) for word in words], extra_ids=0)
    parts["text_encoder"] = UMT5EncoderModel(config)
    parts["transformer_2"] = type(parts["transformer"]).from_config(parts["transformer"].config)
    WanPipeline(**parts, boundary_ratio=0.6, expand_timesteps=True).save_pretrained(folder)
    return json.loads((folder / "model_index.json").read_text())


def run(launcher, *options):
    command = [sys.executable, *launcher, EXAMPLE, *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_under_torchrun_and_alone(tmp_path):
    assert "from 2 rank(s)" in run(TORCHRUN, "--latents", tmp_path / "two.pt")
    assert "from 1 rank(s)" in run([], "--latents", tmp_path / "one.pt")
    two, one = (torch.load(tmp_path / name) for name in ("two.pt", "one.pt"))
    torch.testing.assert_close(two, one)


@pytest.mark.slow
def test_weights_from_a_folder(tmp_path):
    assert _save_two_stage_pipeline(tmp_path)["transformer_2"][1] == "WanTransformer3DModel"
    sizes = ["--frames", 5, "--height", 48, "--width", 48, "--steps", 4]
    assert "OK: " in run(TORCHRUN, "--model", tmp_path, "--prompt", "heron", "--compare", *sizes)
