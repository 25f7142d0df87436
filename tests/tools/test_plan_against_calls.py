"""The figures of `seqfuse plan` beside what real layers save, send and choose."""

import json
import shlex
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.__main__ import main
from seqfuse.tools import models
from tests.support.ranks import on_ranks
from tests.support.traffic import exchanges

PLAIN = models.Model("plain", 3, 8, 1, 1, 1, (1, 1, 1), (1, 1, 1), (5, 3, 7))
TINY = {
    "plain": PLAIN,
    "front": replace(PLAIN, name="front", text=5),
    "back": replace(PLAIN, name="back", text=6, text_first=False),
}
NEAR = "--pattern 'Neighborhood((3,3,3))'", {"pattern": seqfuse.Neighborhood((3, 3, 3))}
WINDOW = "--window 2,2,4", {"window": (2, 2, 4)}
DENSE, CAUSAL = ("", {}), ("--causal", {"causal": True})
LAYER = "--grid 5,3,7 --dim 24 --heads 3"
CASES = [
    ("--model plain", *DENSE),
    ("--model front --batch 2 --dtype float32", *DENSE),
    ("--model back", *CAUSAL),
    ("--model plain", *WINDOW),
    ("--model plain --batch 2 --chunks 2", *WINDOW),
    ("--model back", *WINDOW),
    ("--model plain", *NEAR),
    ("--model back --batch 2", *NEAR),
    (f"{LAYER} --axis 3", "--window -1,1,1", {"window": (-1, 1, 1)}),  # nothing need move
    (f"{LAYER} --axis 3 --key-heads 1", *WINDOW),
    (f"{LAYER} --key-heads 3 --batch 2", *CAUSAL),
]


def _call(found, options, strategy):
    """The call that `found` describes, as a function; and the layer's parameters."""
    layer, sizes, axis = found["layer"], found["shard_sizes"], found["axis"]
    heads, head_dim, batch = layer["heads"], layer["head_dim"], layer["batch"]
    parallel = seqfuse.SequenceParallel(None, axis, strategy, found["fastest"]["chunks"])
    dtype, given = {2: torch.bfloat16, 4: torch.float32}[layer["itemsize"]], {"shard_sizes": sizes}
    shape = [0] if found["model"] else list(layer["grid"])
    shape[axis - 1] = sizes[dist.get_rank()]
    if found["model"] and options.keys() & {"window", "pattern"}:
        given["grid"] = layer["grid"]

    def tensor(*shape):
        return torch.randn(batch, *shape, dtype=dtype, requires_grad=True)

    if not layer["projections"]:
        qkv = [tensor(*shape, n, head_dim) for n in (heads, *[layer["key_heads"]] * 2)]
        return lambda: seqfuse.attention(*qkv, parallel=parallel, **options, **given), []
    kind, inputs = seqfuse.nn.SelfAttention, [tensor(*shape, heads * head_dim)]
    if layer["text_tokens"]:
        kind = seqfuse.nn.JointAttention
        options = options | {"context_first": TINY[found["model"]["name"]].text_first}
        inputs.append(tensor(layer["text_tokens"], heads * head_dim))
    module = kind(heads * head_dim, heads, parallel=parallel, dtype=dtype, **options)
    return lambda: module(*inputs, **given), list(module.parameters())


def _measured(found, options, strategy):
    """This rank's bytes. Storages stay alive to the end, so that no address is used twice."""
    (call, parameters), saved, exchanged = _call(found, options, strategy), {}, {}
    sent, sizes = torch.zeros(found["ranks"], dtype=torch.int64), []

    def note(storages, tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    def all_to_all(receive, send, *arguments, real=dist.all_to_all_single, **keywords):
        note(exchanged, receive), note(exchanged, send)
        sent.add_(torch.tensor(sizes.pop()) * send.itemsize)
        return real(receive, send, *arguments, **keywords)

    with (
        mock.patch.object(dist, "all_to_all_single", all_to_all),
        exchanges(lambda group, counts: sizes.append(counts)),
        torch.autograd.graph.saved_tensors_hooks(lambda t: note(saved, t), lambda t: t),
    ):
        call()
    for parameter in parameters:
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    rank, node = dist.get_rank(), torch.arange(found["ranks"]) // found["ranks_per_node"]
    return {
        "saved": sum(storage.nbytes() for storage in saved.values()),
        "buffers": sum(each.nbytes() for at, each in exchanged.items() if at not in saved),
        "sent_most": int(sent.sum() - sent[rank]),
        "sent_off_node_most": int(sent[node != node[rank]].sum()),
    }


def _on_rank(found, options):
    with seqfuse.use_backend("torch"):
        with seqfuse.explain() as records:
            _call(found, options, "auto")[0]()
        names = [row["strategy"] for row in found["strategies"]]
        return records[0].strategy, [_measured(found, options, name) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    ("layer", "flags", "options"), CASES, ids=[f"{a} {b}" for a, b, _ in CASES]
)
def test_a_real_call_saves_sends_and_picks_what_is_planned(layer, flags, options, ranks, capsys):
    machines = f"--ranks {ranks} --ranks-per-node {ranks // 2} --link cpu --inter-node-link cpu"
    with mock.patch.dict(models.MODELS, TINY):
        main(["plan", *shlex.split(f"{layer} {flags} {machines} --json")])
    found = json.loads(capsys.readouterr().out)
    choices, by_rank = zip(*on_ranks(ranks, _on_rank, found, options), strict=True)
    assert set(choices) == {found["auto"]["strategy"]}
    for row, measured in zip(found["strategies"], zip(*by_rank, strict=True), strict=True):
        most = {key: max(own[key] for own in measured) for key in measured[0]}
        assert most == {key: (row | row["memory"])[key] for key in most}, row["strategy"]
