"""What users store: a small sample of every public module, an exported program and a tuning file.

`python -m tests.stored.samples NAME` writes them to the folder NAME beside this file. Do that once
for each release, with that release checked out, and never write a folder again.
"""

import io
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import seqfuse
from seqfuse.compat import colossalai, distrifuser, opensora
from seqfuse.integrations.diffusers import parallelize
from tests.integrations import models, zoo
from tests.support import ranks

FOLDER = Path(__file__).parent
RANKS = 2


def rope():
    return seqfuse.Rope.axial((3, 4), (4, 4))


def on_one_device():
    """For each name: a new module, and the arguments and keywords of a call."""
    grid, tokens, text = torch.randn(1, 3, 4, 16), torch.randn(2, 6, 16), torch.randn(1, 5, 16)
    rotary = opensora.RotaryEmbedding(8)
    windows = {"window": (-1, 2), "shift": (0, 1), "qk_norm": True}
    encoder = nn.TransformerEncoderLayer(16, 2, 8, dropout=0.0, batch_first=True)
    open_sora = {"qkv_bias": True, "qk_norm": True, "rope": rotary.rotate_queries_or_keys}
    return {
        "SelfAttention": (seqfuse.nn.SelfAttention(16, 2, **windows), [grid], {"rope": rope()}),
        "CrossAttention": (seqfuse.nn.CrossAttention(16, 2), [tokens, text, [2, 3]], {}),
        "JointAttention": (
            seqfuse.nn.JointAttention(16, 2, qk_norm="layer", num_kv_heads=1),
            [tokens, tokens[:, :2]],
            {},
        ),
        "RMSNorm": (seqfuse.nn.RMSNorm(16), [tokens], {}),
        "MultiheadAttention": (
            seqfuse.nn.MultiheadAttention(16, 2, add_bias_kv=True),
            [tokens] * 3,
            {"need_weights": False},
        ),
        "converted": (seqfuse.convert(encoder), [tokens], {}),
        "opensora.Attention": (opensora.Attention(16, 2, **open_sora), [tokens], {}),
        "opensora.MultiHeadCrossAttention": (
            opensora.MultiHeadCrossAttention(16, 2),
            [tokens, text, [2, 3]],
            {},
        ),
        "LinearWithGradAccum": (colossalai.LinearWithGradAccum(16, 4), [tokens], {}),
    }


def on_two_ranks():
    """As `on_one_device`, for the modules that need a process group."""
    from diffusers.models.attention_processor import Attention

    opensora.set_sequence_parallel_group(dist.group.WORLD)
    parallel, config = seqfuse.SequenceParallel(chunks=2), distrifuser.DistriConfig(False, False)
    whole, text = torch.randn(1, 6, 16), torch.randn(1, 5, 16)
    shard, features = seqfuse.split(whole, 1), seqfuse.split(whole, 2)
    grid = seqfuse.split(torch.randn(1, 3, 4, 16), 1)
    samples = {
        "SelfAttention": (
            seqfuse.nn.SelfAttention(16, 2, qk_norm=True, parallel=parallel),
            [grid],
            {"rope": rope()},
        ),
        "MultiheadAttention": (
            seqfuse.nn.MultiheadAttention(16, 2, batch_first=True, parallel=parallel),
            [shard] * 3,
            {"need_weights": False},
        ),
        "ColumnParallelLinear": (
            seqfuse.nn.ColumnParallelLinear(16, 4, sequence_dim=1),
            [shard],
            {},
        ),
        "RowParallelLinear": (seqfuse.nn.RowParallelLinear(16, 4, sequence_dim=1), [features], {}),
        "TensorParallelAttention": (
            seqfuse.nn.TensorParallelAttention(Attention(16, heads=3, dim_head=4)),
            [whole],
            {},
        ),
        "DistriAttentionTP": (
            distrifuser.DistriAttentionTP(Attention(16, heads=2, dim_head=4), config),
            [whole],
            {},
        ),
        "Linear1D_Col": (colossalai.Linear1D_Col(16, 4, gather_output=True), [whole], {}),
        "Linear1D_Row": (colossalai.Linear1D_Row(16, 4), [features], {}),
        "SeqParallelAttention": (opensora.SeqParallelAttention(16, 2, qk_norm=True), [shard], {}),
        "SeqParallelMultiHeadCrossAttention": (
            opensora.SeqParallelMultiHeadCrossAttention(16, 2),
            [shard, text, [5]],
            {},
        ),
    }
    small = {"num_attention_heads": 1, "num_layers": 1}
    with (
        mock.patch.dict(zoo.WAN, small),
        mock.patch.dict(zoo.COGVIDEOX, small),
        mock.patch.dict(zoo.LATTE, small, cross_attention_dim=8),
    ):
        for family in ("wan", "cogvideox", "latte"):
            model, inputs = models.build(family, (2, 2, 2))
            model, inputs = parallelize(model.cpu()), models.moved(inputs, "cpu")
            samples[family] = model, [inputs.pop("hidden_states")], inputs
    return samples


class Exported(nn.Module):
    """Both ops, with most of their optional arguments."""

    def __init__(self):
        super().__init__()
        self.windowed = seqfuse.nn.SelfAttention(16, 2, window=(-1, 2), qk_norm=True)
        self.dense = seqfuse.nn.SelfAttention(16, 2, causal=True)
        self.cross = seqfuse.nn.CrossAttention(16, 2)

    def forward(self, x, text, bias):
        x = self.dense(self.windowed(x, rope=rope()), bias=bias, key_lengths=[9])
        return self.cross(x, text, [5])


def results(module, arguments, keywords):
    """The output, and the gradient of the first argument."""
    first = arguments[0].detach().requires_grad_()
    output = module(*(first if a is arguments[0] else a for a in arguments), **keywords)
    output = output if torch.is_tensor(output) else output[0]
    return output.detach(), torch.autograd.grad(output.square().sum(), first)[0]


def _write_modules(samples, path):
    entries = {}
    for name, (module, *call) in samples.items():
        torch.manual_seed(1)  # the ranks have drawn different amounts for their shards
        with torch.no_grad():  # or a module that ignored its stored state would pass
            for parameter in module.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        entry = {"state": module.state_dict(), "call": call, "results": results(module, *call)}
        torch.save(module, pickled := io.BytesIO())  # after a call, as a user would
        entries[name] = entry | {"pickled": pickled.getvalue()}
    torch.save(entries, path)


def _write_rank(folder):
    _write_modules(on_two_ranks(), folder / f"rank-{dist.get_rank()}.pt")


def _write_program(folder):
    module, arguments = Exported(), [torch.randn(1, 3, 4, 16), torch.randn(1, 5, 16)]
    arguments.append(torch.randn(12, 12))
    program = torch.export.export(module, tuple(arguments))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this checkout
    torch.export.save(program, folder / "program.pt2")
    torch.save((arguments, results(module, arguments, {})), folder / "program-call.pt")


def tuned_step():
    """A training step with short and with long groups."""
    for length in (12, 130):
        layer = seqfuse.nn.SelfAttention(16, 1, qk_norm=True, dtype=torch.float16)
        layer(torch.randn(1, length, 16).half()).sum().backward()


def _write_tuning(folder):
    """Each timing is better than the last, so no winner is a default."""
    from seqfuse.kernels.runtime import tuning_file

    times = (0.9**n for n in range(10_000))
    with mock.patch.dict(os.environ, SEQFUSE_TUNING_FILE=str(folder / "tuning.json")):
        tuning_file.reload()
        seqfuse.tune(tuned_step, timer=lambda function: next(times), report=lambda line: None)
    (folder / "tuning.json.lock").unlink(missing_ok=True)


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    _write_modules(on_one_device(), folder / "one-device.pt")
    _write_program(folder)
    _write_tuning(folder)
    ranks.on_ranks(RANKS, _write_rank, folder)
    ranks.close()


if __name__ == "__main__":
    from tests.stored import samples  # ranks cannot unpickle a function of `__main__`

    samples.write(FOLDER / sys.argv[1])
