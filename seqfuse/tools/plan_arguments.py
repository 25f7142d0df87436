"""The flags of `seqfuse plan`, checked and turned into a `Setup`."""

import argparse
import math
import os
import re
from typing import Any

import torch

from seqfuse.comm.links import LINKS, Link, Nodes, parse_link
from seqfuse.comm.plans.geometry import Geometry
from seqfuse.core import checks
from seqfuse.layout.patterns import Pattern, Sparse, Windows
from seqfuse.layout.shards import Grid
from seqfuse.layout.sparse.boxes import Tiles
from seqfuse.ops import pattern_checks
from seqfuse.tools import models, planning
from seqfuse.tools.models import Model

# The figures of a link lie within this factor of 1, so that no time overflows or rounds to zero.
LINK_RANGE = 1e30


def integers(text: str) -> tuple[int, ...]:
    return tuple(int(entry) for entry in text.split(","))


class Given(argparse.Action):
    """Stores a flag that a model decides, and notes in `given` that the user has set it."""

    def __call__(self, parser: Any, args: Any, values: Any, option_string: Any = None) -> None:
        setattr(args, self.dest, values)
        args.given = (*args.given, self.option_strings[0])


def add_to(command: argparse.ArgumentParser) -> None:
    """The flags beyond those that describe a layer to `tune` too."""
    add = command.add_argument
    add("--ranks", type=int, default=8, help="in the group")
    # Abbreviations of --ranks, which argparse would otherwise confuse with --ranks-per-node.
    add("--rank", "--ran", "--ra", "--r", dest="ranks", type=int, help=argparse.SUPPRESS)
    add("--axis", action=Given, type=int, default=1, help="the sharded grid axis, from 1")
    add("--shard-sizes", type=integers, help="none cuts as torch.chunk does")
    add("--shift", type=integers, help="of the windows")
    add("--pattern", help="in place of --window, as in 'Neighborhood((3,7,7))'")
    add("--causal", action="store_true", help="with a causal mask")
    add("--key-heads", action=Given, type=int, help="plan `attention` on q, k and v instead")
    add("--chunks", type=int, help="depth of the pipeline; none chooses")

    add = command.add_argument_group("a released model, in place of the layer's sizes").add_argument
    add("--model", help=f"one of {', '.join(models.MODELS)}")
    add("--video", help="frames x height x width, as in 81x720x1280; none is a usual size")
    add("--image", help="height x width, as in 1024x1024")
    add("--text-tokens", type=int, help="in joint attention; none is the pipeline's default")

    add = command.add_argument_group("the machines").add_argument
    add(
        "--link",
        help=f"within a node: one of {', '.join(LINKS)}, and figures that replace its own, as in "
        "infiniband,bandwidth=25,latency=30,tflops=400 (GB/s, µs, TFLOP/s); none is nvlink, or on "
        "one node SEQFUSE_LINK",
    )
    add("--ranks-per-node", type=int, help="consecutive ranks that share --link; none is all")
    add("--inter-node-link", help="as --link, without tflops; none is SEQFUSE_LINK or infiniband")

    add = command.add_argument_group("output").add_argument
    add("--memory", action="store_true", help="add memory per rank, as --model does")
    add("--json", action="store_true", help="print every figure as JSON, in place of the tables")


def apply_model(args: argparse.Namespace) -> Model | None:
    """The model, if there is one. Its grid, width and heads are then written into `args`."""
    if args.model is None:
        for name in ("video", "image", "text_tokens"):
            if getattr(args, name) is not None:
                raise ValueError(f"{_flag(name)} needs a --model: {', '.join(models.MODELS)}")
        return None
    model = models.named(args.model)
    if args.given:
        raise ValueError(
            f"{args.given[0]} cannot be used with --model, which sets the layer and shards its "
            "flat tokens; give the size with --video or --image"
        )
    args.grid = model.grid(_size(args, model))
    args.dim, args.heads = model.heads * model.head_dim, model.heads
    if math.prod(args.grid) + sum(_text(args, model)) > planning.MOST_TOKENS:
        raise ValueError(
            f"--video or --image, with --text-tokens, may come to {planning.MOST_TOKENS:,} tokens"
        )
    return model


def setup_of(args: argparse.Namespace, model: Model | None) -> planning.Setup:
    for name in ("ranks", "key_heads", "chunks", "ranks_per_node"):
        if getattr(args, name) is not None:
            checks.positive_int(_flag(name), getattr(args, name))
    if args.heads % (args.key_heads or 1):
        raise ValueError(f"--key-heads must divide the {args.heads} heads, got {args.key_heads}")
    ends = (0, 0) if model is None else _text(args, model)
    grid = (
        planning.sharded_grid(args.grid, args.axis, args.ranks, args.shard_sizes)
        if model is None
        else _flat_grid(args, ends)
    )
    geometry = Geometry(
        grid, grid, args.heads, args.key_heads or args.heads, args.dim // args.heads,
        _pattern(args, None if model is None else args.grid, ends),
        samples=args.batch, itemsize=getattr(torch, args.dtype).itemsize,
        widths=None if args.key_heads else (args.dim, args.dim), replicated=ends, joint=any(ends),
    )  # fmt: skip
    size = () if model is None else _size(args, model)
    return planning.Setup(geometry, args.chunks, *_links(args), model, size)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _size(args: argparse.Namespace, model: Model) -> tuple[int, ...]:
    """Frames, if the model has any, height and width. To a video model an image is one frame."""
    if args.video is not None and args.image is not None:
        raise ValueError("give --video or --image, not both")
    if args.video is None and args.image is None:
        return model.default_size
    text, count, form = args.video, 3, "--video must be frames x height x width, as in 81x720x1280"
    if text is None:
        text, count, form = args.image, 2, "--image must be height x width, as in 1024x1024"
    entries = re.split("[x,\N{MULTIPLICATION SIGN}]", text.lower())
    if len(entries) != count or not all(re.fullmatch(r" *\d{1,18} *", n) for n in entries):
        raise ValueError(f"{form}; got {text!r}")
    frames, height, width = (1, *map(int, entries))[-3:]
    if model.makes_video:
        return frames, height, width
    if frames != 1:
        raise ValueError(f"{model.name} makes images: use --image {height}x{width}, not --video")
    return height, width


def _text(args: argparse.Namespace, model: Model) -> tuple[int, int]:
    """The tokens that every rank holds before its shard, and after it."""
    if args.text_tokens is not None and not model.text:
        raise ValueError(
            f"--text-tokens is for joint attention, but {model.name} reads its text by "
            "cross-attention, which sends nothing"
        )
    text = model.text if args.text_tokens is None else args.text_tokens
    if text < 0:
        raise ValueError(f"--text-tokens must be at least 0, got {text}")
    return (text, 0) if model.text_first else (0, text)


def _flat_grid(args: argparse.Namespace, ends: tuple[int, int]) -> Grid:
    """All tokens in one row. To a plan, the text is part of the first or of the last shard."""
    if args.ranks > planning.MOST_RANKS:
        raise ValueError(f"--ranks may be up to {planning.MOST_RANKS}, got {args.ranks}")
    video = planning.sharded_grid((math.prod(args.grid),), 1, args.ranks, args.shard_sizes)
    sizes = list(video.shards)
    sizes[0] += ends[0]
    sizes[-1] += ends[1]
    return Grid((sum(sizes),), 0, tuple(sizes))


def _pattern(
    args: argparse.Namespace, shape: tuple[int, ...] | None, ends: tuple[int, int]
) -> Pattern:
    """As a call makes it. `shape` is the grid of tokens that come flat."""
    if args.pattern is not None:
        rule = planning.pattern_of(args.pattern)
        pattern_checks.of_module(rule, args.window, args.causal)
        pattern_checks.pattern(rule, len(args.grid), torch.empty(0), args.heads)
        return Sparse(rule, shape, ends)
    if args.window is None:
        return Windows(causal=args.causal)
    if not any(ends):
        return Windows(args.window, args.shift, args.causal, shape)
    if args.causal:
        raise ValueError("--causal cannot be used with --window on a model with joint text")
    return Sparse(Tiles(args.window, args.shift), shape, ends)


def _links(args: argparse.Namespace) -> tuple[Link, Nodes | None]:
    """The link within a node, and the nodes if there are several."""
    setting, between = os.environ.get("SEQFUSE_LINK", ""), None
    if args.inter_node_link is not None:
        if args.ranks_per_node is None:
            raise ValueError("--inter-node-link needs --ranks-per-node")
        if "tflops" in args.inter_node_link.lower():
            raise ValueError("--inter-node-link takes no tflops: give a rank's speed in --link")
        between = _link("--inter-node-link", args.inter_node_link, "infiniband")
    link = None if args.link is None else _link("--link", args.link, "nvlink")
    if args.ranks_per_node is None or args.ranks <= args.ranks_per_node:
        return link or _link("SEQFUSE_LINK", setting, "nvlink"), None
    if between is None and setting:  # a group that spans nodes sets it to the link between them
        between = _link("SEQFUSE_LINK", setting, "nvlink")
        link = link or LINKS["nvlink"]._replace(tflops=between.tflops)
    link, between = link or LINKS["nvlink"], between or LINKS["infiniband"]
    return link, Nodes(args.ranks_per_node, between._replace(tflops=link.tflops))


def _link(source: str, text: str, default: str) -> Link:
    try:
        link = parse_link(text, default)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if not all(1 / LINK_RANGE <= figure <= LINK_RANGE for figure in link):
        raise ValueError(
            f"{source}: figures must be from {1 / LINK_RANGE:g} to {LINK_RANGE:g}, got {text!r}"
        )
    return link
