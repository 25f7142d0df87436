"""Four blocks of diffusers' Wan or Flux with random weights, and how each is made parallel."""

import copy
import importlib
import math
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench.overlap.layers import dtype_on
from bench.workloads import ACROSS, Workload

NAMES = "wan", "flux"
BLOCKS, CHANNELS, TEXT_WIDTH = 4, 16, 64
# Wan has 512 tokens of text for the 32,760 of a 480p video, and Flux for the 4,096 of an image.
TOKENS_PER_TEXT = {"wan": 64, "flux": 8}


def attention_of(name: str, rotated: Workload, ranks: int) -> Workload:
    """The model's self-attention layer, at the sizes of `rotated`."""
    layer = replace(rotated, name=name)
    if name == "wan":
        return replace(layer, qk_norm=ACROSS)
    return replace(layer, qk_norm=True, text=_text_tokens(layer, ranks))


def _text_tokens(layer: Workload, ranks: int) -> int:
    """Diffusers shards Flux's text, and only evenly."""
    return ranks * math.ceil(layer.tokens / TOKENS_PER_TEXT[layer.name] / ranks)


@dataclass(frozen=True)
class Model:
    module: Any
    inputs: dict[str, Any]

    @classmethod
    def around(cls, layer: Workload, ranks: int, device: torch.device) -> "Model":
        """Diffusers' own model with that self-attention. Equally seeded ranks get the same."""
        dtype = dtype_on(device)
        module, inputs = (_wan if layer.name == "wan" else _flux)(layer, ranks)
        inputs = {
            name: value.to(device, value.dtype if name.endswith("_ids") else dtype)
            for name, value in inputs.items()
        }
        return cls(torch.nn.Module.to(module, device, dtype), inputs | {"return_dict": False})

    def copy(self) -> "Model":
        return replace(self, module=copy.deepcopy(self.module))

    def run(self, which: str) -> Tensor:
        """One of `PASSES`. Returns the output."""
        with torch.set_grad_enabled(which != "forward"):
            (output,) = self.module(**self.inputs)
        if which != "forward":
            output.square().mean().backward()
            self.module.zero_grad()
        return output.detach()

    def enable_ulysses(self, ranks: int) -> None:
        """Diffusers' own. It divides by the number of accelerators, which may be none."""
        config = importlib.import_module("diffusers").ContextParallelConfig(ulysses_degree=ranks)
        count = max(1, torch.accelerator.device_count())
        with mock.patch.object(torch.accelerator, "device_count", lambda: count):
            self.module.enable_parallelism(config=config)


def _wan(layer: Workload, ranks: int) -> tuple[Any, dict[str, Tensor]]:
    module = importlib.import_module("diffusers").WanTransformer3DModel(
        num_attention_heads=layer.heads,
        attention_head_dim=layer.head_dim,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=TEXT_WIDTH,
        ffn_dim=layer.width * 27 // 10,  # as in the 14B model
        num_layers=BLOCKS,
        rope_max_seq_len=max(layer.grid),
    )
    frames, rows, columns = layer.grid
    return module, {
        "hidden_states": torch.randn(1, CHANNELS, frames, 2 * rows, 2 * columns),
        "encoder_hidden_states": torch.randn(1, _text_tokens(layer, ranks), TEXT_WIDTH),
        "timestep": torch.tensor([500.0]),
    }


def _flux(layer: Workload, ranks: int) -> tuple[Any, dict[str, Tensor]]:
    module = importlib.import_module("diffusers").FluxTransformer2DModel(
        num_attention_heads=layer.heads,
        attention_head_dim=layer.head_dim,
        in_channels=4 * CHANNELS,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        num_layers=BLOCKS // 2,
        num_single_layers=BLOCKS // 2,
        axes_dims_rope=layer.rope,
    )
    frames, rows, columns = layer.grid
    axes = (torch.arange(float(size)) for size in (1, frames * rows, columns))
    return module, {
        "hidden_states": torch.randn(1, layer.tokens, 4 * CHANNELS),
        "encoder_hidden_states": torch.randn(1, layer.text, TEXT_WIDTH),
        "pooled_projections": torch.randn(1, TEXT_WIDTH),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(*axes),
        "txt_ids": torch.zeros(layer.text, 3),
    }
