"""`DistriAttentionTP`."""

import torch
from torch import Tensor, nn

from seqfuse.compat.distrifuser.config import DistriConfig
from seqfuse.lazy.context import really
from seqfuse.tensor_parallel.attention import TensorParallelAttention


class DistriAttentionTP(TensorParallelAttention):
    """`TensorParallelAttention` over the config's `batch_group`. `counter` counts its calls."""

    def __init__(self, module: nn.Module, distri_config: DistriConfig) -> None:
        if not isinstance(distri_config, DistriConfig):
            raise TypeError(
                f"distri_config must be a DistriConfig, got {type(distri_config).__name__}"
            )
        super().__init__(module, distri_config.batch_group)
        self.distri_config = distri_config
        self.set_counter()

    @property
    def counter(self) -> int:
        return int(self._calls)

    @counter.setter
    def counter(self, counter: int) -> None:
        self.set_counter(counter)

    def set_counter(self, counter: int = 0) -> None:
        # A tensor, since `torch.compile` would compile again for each value of an int.
        with really(), torch.inference_mode(False):
            self._calls = torch.tensor(counter, device="cpu")

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **cross_attention_kwargs: object,
    ) -> Tensor:
        y = super().forward(
            hidden_states, encoder_hidden_states, attention_mask, **cross_attention_kwargs
        )
        self._calls.add_(1)
        return y
