"""What plans assume about the machines: how fast a rank sends, and how fast it computes."""

import functools
import math
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Link(NamedTuple):
    bandwidth: float  # GB/s that one rank can send
    latency: float  # µs per exchange, its launch included
    tflops: float  # that one rank sustains in matmuls

    def __str__(self) -> str:
        return f"{self.bandwidth:g} GB/s, {self.latency:g} µs, {self.tflops:g} TFLOP/s"


class Nodes(NamedTuple):
    """Machines that each hold `ranks` consecutive ranks, and the link between them.

    Only `seqfuse plan` knows them: a run has one link for all pairs of ranks.
    """

    ranks: int
    link: Link

    def apart(self, ranks: int) -> Tensor:
        """`[from, to]` for a group of so many `ranks`: whether the two are on different nodes."""
        node = torch.arange(ranks, device="cpu") // self.ranks
        return node[:, None] != node


# Round figures for H100s, and for one CPU core behind gloo. None of them was measured.
LINKS = {
    "nvlink": Link(300, 28, 600),
    "infiniband": Link(50, 40, 600),
    "pcie": Link(25, 40, 600),
    "cpu": Link(1, 262, 0.1),
}
FAST = 100  # GB/s


def parse_link(text: str, default: str) -> Link:
    """The link that `text` describes: a name, figures, or both.

    Examples are `infiniband`, `bandwidth=12.5` and `pcie,latency=20,tflops=250`.
    """
    entries = [entry.strip() for entry in text.lower().split(",") if entry.strip()]
    link = LINKS[entries.pop(0) if entries and entries[0] in LINKS else default]
    for entry in entries:
        name, _, figure = (part.strip() for part in entry.partition("="))
        try:
            value = float(figure)
        except ValueError:
            value = math.nan
        if name not in Link._fields or not 0 < value < math.inf:
            raise ValueError(
                f"a link is one of {', '.join(LINKS)}, then any of bandwidth=<GB/s>, "
                f"latency=<µs> and tflops=<TFLOP/s>, all positive; got {entry!r} in {text!r}"
            )
        link = link._replace(**{name: value})
    return link


def link_text(link: Link) -> str:
    """A value of `SEQFUSE_LINK` that means `link`: the nearest name, and what differs from it."""

    def spelled(name: str) -> list[str]:
        figures = zip(Link._fields, link, LINKS[name], strict=True)
        own = (f"{field}={value}" for field, value, usual in figures if value != usual)
        return [name, *(entry.removesuffix(".0") for entry in own)]

    shortest: list[str] = min(map(spelled, LINKS), key=len)
    return ",".join(shortest)


def link_for(group: dist.ProcessGroup) -> Link:
    """`SEQFUSE_LINK`, or what the group's backend suggests. It must be the same on every rank."""
    return _configured("nvlink" if "nccl" in dist.get_backend_config(group) else "cpu")


@functools.cache  # read once: backward must make the plan that its forward made
def link_setting() -> str:
    return os.environ.get("SEQFUSE_LINK", "")


@functools.cache
def _configured(default: str) -> Link:
    try:
        return parse_link(link_setting(), default)
    except ValueError as error:
        raise ValueError(f"SEQFUSE_LINK: {error}") from None


def default_chunks(bytes_per_rank: int, link: Link) -> int:
    """How many chunks an exchange of `bytes_per_rank` is cut into.

    More chunks hide more of a slow link. On a fast one they only make the kernels smaller.

    A chunk's bytes take at least as long as its latency.
    """
    worthwhile = int(bytes_per_rank / (link.bandwidth * link.latency * 1e3))
    return max(1, min(4 if link.bandwidth >= FAST else 8, worthwhile))
