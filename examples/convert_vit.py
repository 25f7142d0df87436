"""Load ViT-B/16 into a stock `nn.TransformerEncoder`, convert it, and compare the logits.

    python examples/convert_vit.py
    torchrun --standalone --nproc-per-node 3 examples/convert_vit.py

Under torchrun the 197 tokens are sharded over the ranks. It needs `transformers`, which downloads
the checkpoint (350 MB) from Hugging Face.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from transformers import ViTForImageClassification

import seqfuse

CHECKPOINT = "google/vit-base-patch16-224"
TOLERANCE = 1e-3


def stock_encoder(original):
    """torch's own encoder, holding the weights of the Hugging Face model `original`."""
    config = original.config
    layer = nn.TransformerEncoderLayer(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        activation=config.hidden_act,
        layer_norm_eps=config.layer_norm_eps,
        batch_first=True,
        norm_first=True,
    )
    encoder = nn.TransformerEncoder(
        layer, config.num_hidden_layers, original.vit.layernorm, enable_nested_tensor=False
    )
    for ours, theirs in zip(encoder.layers, original.vit.layers, strict=True):
        attention = theirs.attention
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        ours.self_attn.in_proj_weight = nn.Parameter(torch.cat([p.weight for p in projections]))
        ours.self_attn.in_proj_bias = nn.Parameter(torch.cat([p.bias for p in projections]))
        ours.self_attn.out_proj = attention.o_proj
        ours.norm1, ours.norm2 = theirs.layernorm_before, theirs.layernorm_after
        ours.linear1, ours.linear2 = theirs.mlp.fc1, theirs.mlp.fc2
    return encoder.eval()


def pictures(size):
    """Stripes and rings, in the model's range of -1 to 1."""
    y, x = torch.meshgrid([torch.linspace(-1, 1, size)] * 2, indexing="ij")
    phases = torch.tensor([0.0, 0.5, 1.0])[:, None, None]
    return torch.stack([(20 * x + phases).sin(), (30 * torch.hypot(x, y) + phases).sin()])


@torch.no_grad()
def main():
    sharded = "RANK" in os.environ
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if sharded:
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # or exchanges queue behind compute
        dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")

    original = ViTForImageClassification.from_pretrained(CHECKPOINT).to(device)
    images = pictures(original.config.image_size).to(device)
    expected = original(images).logits

    parallel = seqfuse.SequenceParallel() if sharded else None
    encoder = seqfuse.convert(stock_encoder(original), parallel)
    tokens = original.vit.embeddings(images)
    shard = seqfuse.split(tokens, 1) if sharded else tokens
    encoded = seqfuse.gather(encoder(shard), 1) if sharded else encoder(shard)
    logits = original.classifier(encoded[:, 0])

    error = (logits - expected).abs().max().item()
    labels = [original.config.id2label[index] for index in logits.argmax(1).tolist()]
    print(
        f"rank {os.environ.get('RANK', 0)}: {shard.shape[1]} of {tokens.shape[1]} tokens, "
        f"largest logit error {error:.1e} ({'OK' if error < TOLERANCE else 'FAILED'}), "
        f"labels {labels}\n",
        end="",  # one write, so that the ranks' lines do not mix
    )
    if sharded:
        dist.barrier()  # gloo may abort at exit if its last collective is still being torn down
        dist.destroy_process_group()
    return 0 if error < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
