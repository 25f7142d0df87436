"""Everything that is timed, by name. Our backends have the names that `use_backend` takes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import seqfuse
from bench import diffusers_layers, peers
from bench.problem import Layer, Pieces, Problem
from seqfuse.ops.backends import selection


class Unavailable(Exception):
    """The message says why a contender cannot run here."""


@dataclass(frozen=True)
class Contender:
    layer: Layer
    differs: str | None = None  # how, if it does not compute the workload's layer
    no_backward: str | None = None  # why, if it has none
    pieces: Pieces | None = None


def on_backend(name: str, problem: Problem) -> Contender:
    if name != "torch":
        _refuse_the_interpreter(name, problem.device)
    if error := selection.unsupported_reason(name, problem.x, problem.workload.head_dim):
        raise Unavailable(str(error))

    def layer(x: Tensor) -> Any:
        with seqfuse.use_backend(name):
            return problem.layer(x, rope=problem.rope)

    return Contender(layer)


def _refuse_the_interpreter(name: str, device: torch.device) -> None:
    if device.type == "cuda":
        from seqfuse.kernels.device.language import INTERPRETED

        if INTERPRETED:
            raise Unavailable("TRITON_INTERPRET is set, and the interpreter is never timed")
    elif name != "auto":
        raise Unavailable("needs a GPU; Triton's interpreter is never timed")


def _eager(problem: Problem) -> Contender:
    return Contender(problem.plain(peers.sdpa_core(problem.windows)))


def _compiled(problem: Problem) -> Contender:
    return Contender(torch.compile(_eager(problem).layer, fullgraph=True, dynamic=False))


def _diffusers(problem: Problem) -> Contender:
    if problem.workload.model is None:
        raise Unavailable("diffusers has no such layer")
    try:
        layer, pieces = diffusers_layers.layer_of(problem)
    except ImportError as error:
        raise Unavailable(f"diffusers does not import: {error}") from error
    return Contender(layer, pieces=pieces)


def _compiled_diffusers(problem: Problem) -> Contender:
    eager = _diffusers(problem)
    return replace(eager, layer=torch.compile(eager.layer, fullgraph=True, dynamic=False))


def _flex(problem: Problem) -> Contender:
    """The whole layer is compiled, as FlexAttention itself must be."""
    layer = problem.plain(peers.flex_core(problem.windows))
    reason = "FlexAttention has no backward on a CPU" if problem.device.type == "cpu" else None
    return Contender(torch.compile(layer, fullgraph=True, dynamic=False), no_backward=reason)


def _flash_attn(problem: Problem) -> Contender:
    try:
        core = peers.flash_core(problem.windows, problem.device)
    except ImportError as error:
        raise Unavailable(f"flash-attn does not import: {error}") from error
    if problem.dtype == torch.float32:
        raise Unavailable("flash-attn takes only float16 and bfloat16")
    return Contender(problem.plain(core))


def _lacks(problem: Problem) -> str | None:
    parts = {"QK norm": problem.workload.qk_norm, "RoPE": problem.workload.rope}
    return ", ".join(f"no {name}" for name, needed in parts.items() if needed) or None


def _one_stream(problem: Problem) -> seqfuse.nn.SelfAttention:
    if not isinstance(problem.layer, seqfuse.nn.SelfAttention):
        raise Unavailable("it has no second stream")
    return problem.layer


def _stock_multihead(problem: Problem) -> Contender:
    layer = peers.multihead(torch.nn.MultiheadAttention, _one_stream(problem), problem.windows)
    return Contender(layer, _lacks(problem))


def _our_multihead(problem: Problem) -> Contender:
    if (kind := getattr(seqfuse.nn, "MultiheadAttention", None)) is None:
        raise Unavailable("this seqfuse has no nn.MultiheadAttention")
    if lacks := _lacks(problem):
        raise Unavailable(f"it has {lacks}")
    _refuse_the_interpreter("auto", problem.device)
    inner = peers.multihead(kind, _one_stream(problem), problem.windows)

    def layer(x: Tensor) -> Tensor:
        with seqfuse.use_backend("auto"):
            return inner(x)

    return Contender(layer)


Builder = Callable[[Problem], Contender]
OURS: dict[str, Builder] = {
    **{name: functools.partial(on_backend, name) for name in selection.NAMES},
    "seqfuse-mha": _our_multihead,
}
PEERS: dict[str, Builder] = {
    "eager": _eager,
    "compiled": _compiled,
    "mha": _stock_multihead,
    "flex": _flex,
    "flash-attn": _flash_attn,
    "diffusers": _diffusers,
    "diffusers-compiled": _compiled_diffusers,
}
INDUCTOR_PEERS = ("compiled", "diffusers-compiled", "flex")
CONTENDERS: dict[str, Builder] = {
    **OURS,
    **PEERS,
    "floor": lambda problem: Contender(peers.floor(problem.layer), "the projections alone"),
}
