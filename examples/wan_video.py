"""Generate a video with diffusers' `WanPipeline`, its transformer spread over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/wan_video.py
    torchrun --standalone --nproc-per-node 8 examples/wan_video.py \\
        --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --prompt "A heron takes off" --video heron.mp4

Without `--model` the transformer is tiny and random, and its latents are compared with one rank's.
`--sparse 9,15,15` lets a patch see only that many frames, rows and columns around it, after
`--dense-steps` steps in which the layout of the video is decided.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.utils import export_to_video
from diffusers.utils.import_utils import is_imageio_available

import seqfuse
from seqfuse.integrations.diffusers import convert, parallelize, set_pattern

TINY = {"frames": 9, "height": 48, "width": 80, "steps": 4}
RELEASED = {"frames": 81, "height": 480, "width": 832, "steps": 50}
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}  # relative to the norm of the latents


def neighbourhood(text: str) -> seqfuse.Neighborhood:
    frames, rows, columns = map(int, text.split(","))
    return seqfuse.Neighborhood((frames, rows, columns))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a folder or Hub name of released weights")
    parser.add_argument("--prompt", help="needs --model")
    for name in TINY:
        usual = f"{TINY[name]}, or {RELEASED[name]} with --model"
        parser.add_argument(f"--{name}", type=int, help=usual)
    parser.add_argument("--sparse", type=neighbourhood, metavar="T,H,W", help="in patches")
    parser.add_argument("--dense-steps", type=int, help="before --sparse begins; a quarter of all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compare", action="store_true", help="with one rank, also with --model")
    parser.add_argument("--latents", metavar="FILE", help="save them with torch.save")
    parser.add_argument("--video", metavar="FILE", help="save it; needs imageio and imageio-ffmpeg")
    args = parser.parse_args()
    if args.prompt is not None and not args.model:
        parser.error("--prompt needs --model: the tiny pipeline has no text encoder")
    if args.video and not is_imageio_available():  # said now, not after the last step
        parser.error("--video needs imageio: pip install imageio imageio-ffmpeg")
    for name, value in (RELEASED if args.model else TINY).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
        elif getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if args.dense_steps is None:
        args.dense_steps = args.steps // 4
    elif args.sparse is None or not 0 <= args.dense_steps < args.steps:
        parser.error(f"--dense-steps needs --sparse, and must be from 0 to {args.steps - 1}")
    return args


def tiny_pipeline() -> WanPipeline:
    torch.manual_seed(0)  # the same weights on every rank
    transformer = WanTransformer3DModel(
        num_attention_heads=3, attention_head_dim=24, text_dim=32, ffn_dim=64, num_layers=2
    )
    return WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        transformer=transformer.eval(),
    )


def released_pipeline(name: str, device: torch.device) -> WanPipeline:
    vae = AutoencoderKLWan.from_pretrained(name, subfolder="vae", torch_dtype=torch.float32)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return WanPipeline.from_pretrained(name, vae=vae, torch_dtype=dtype)


def generate(pipe: WanPipeline, args: argparse.Namespace, decode: bool) -> tuple:
    """The final latents and, with `decode`, the frames."""
    generator = torch.Generator().manual_seed(args.seed)  # the same noise on every rank
    text = {"prompt": args.prompt or "A heron takes off from a misty lake"}
    if not args.model:
        embeddings = torch.randn(2, 1, 7, 32, generator=generator).to(pipe.device)
        text = {"prompt_embeds": embeddings[0], "negative_prompt_embeds": embeddings[1]}
    latest = {}

    def choose_pattern(step: int) -> None:
        if args.sparse is not None:
            set_pattern(pipe, args.sparse if step >= args.dense_steps else None)

    def after_step(_pipe: WanPipeline, step: int, _timestep: int, tensors: dict) -> dict:
        latest.update(tensors)
        choose_pattern(step + 1)
        return {}

    choose_pattern(0)
    output = pipe(
        **text,
        num_frames=args.frames,
        height=args.height,
        width=args.width,
        num_inference_steps=args.steps,
        generator=generator,
        output_type="np" if decode else "latent",
        callback_on_step_end=after_step,
    )
    return latest["latents"], output.frames[0] if decode else None


def join_ranks() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or exchanges queue behind compute
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)
    return device


def main() -> int:
    args, device = arguments(), join_ranks()
    first = dist.get_rank() == 0
    pipe = (released_pipeline(args.model, device) if args.model else tiny_pipeline()).to(device)
    pipe.set_progress_bar_config(disable=not (first and args.model))
    if args.sparse is not None:
        convert(pipe)  # so that one rank can run the pattern too
    # Every rank does this, since one that waited for it could run into the group's timeout.
    expected = generate(pipe, args, decode=False)[0] if args.compare or not args.model else None

    parallelize(pipe)
    latents, frames = generate(pipe, args, decode=first and args.video is not None)

    report = [f"Latents {tuple(latents.shape)} from {dist.get_world_size()} rank(s) on {device}."]
    agree = True
    if expected is not None:
        error = ((latents - expected).norm() / expected.norm()).item()
        limit = TOLERANCE[pipe.transformer.dtype]
        agree = error < limit
        report += [f"{'OK' if agree else 'FAILED'}: {error:.1e} from one rank's (limit {limit})."]
    if first:
        print("\n".join(report))
        if args.latents:
            torch.save(latents.cpu(), args.latents)
        if args.video:
            export_to_video(frames, args.video, fps=16)
    dist.barrier()  # gloo may abort at exit if its last collective is still being torn down
    dist.destroy_process_group()
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
