"""Importing this registers `attn_implementation="seqfuse"` with transformers.

A model asks for a mask once per forward, and hands it to each layer's attention. Read in order:

    recognition.py  finds out what one of transformers' mask functions allows
    rule.py         says that in a few numbers and a row for each sample
    mask.py         carries the rule through the model, in place of an L x L tensor
    plan.py         turns the rule into arguments of `seqfuse.attention`
    layer.py        is what each layer calls

Example:
    >>> import torch, transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2)
    >>> model = transformers.AutoModel.from_config(config, attn_implementation="seqfuse")
    >>> model(torch.tensor([[5, 6, 7]])).last_hidden_state.shape
    torch.Size([1, 3, 16])
"""

from transformers import AttentionInterface, AttentionMaskInterface

from seqfuse.integrations.transformers.layer import layer_attention
from seqfuse.integrations.transformers.mask import create_mask

__all__: list[str] = []

AttentionInterface.register("seqfuse", layer_attention)
AttentionMaskInterface.register("seqfuse", create_mask)
