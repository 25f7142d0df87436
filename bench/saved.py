"""What a layer keeps for backward, on one device and on two gloo ranks.

It runs in processes of its own: on a CPU they interpret the Triton kernels, which changes no byte.
"""

import contextlib
import datetime
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import seqfuse
from bench.record import Json
from seqfuse.layout.cache import TABLES
from seqfuse.ops.backends import selection

RANKS = 2
# Half precision, in which the float32 log-sum-exp weighs most, and Open-Sora's head size.
DTYPE, HEADS, HEAD_DIM = torch.bfloat16, 2, 72
# Groups for the short-group kernels and for the streaming ones, and the two lengths compared.
PATTERNS = {"windows of 16": ((16,), (32, 64)), "dense": (None, (132, 140))}
BLOCK_LISTS = "blocks", "transformer_blocks", "single_transformer_blocks"

Storages = dict[int, torch.UntypedStorage]  # by address


def measure(device: torch.device) -> list[Json]:
    """For each backend, pattern and number of ranks: a `ratio` and `rebuilt`, or a `reason`.

    `ratio` is the bytes saved per added byte of input, on the rank where that is largest.
    `rebuilt` counts the tables and plans that a repeated call built.
    """
    interpreting = {"TRITON_INTERPRET": "1"} if device.type == "cpu" else {}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, interpreting):
        spawn(_rank, (Path(folder), device), RANKS)
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]
    return [
        rows[0]
        | {key: max(row[key] for row in rows) for key in ("ratio", "rebuilt") if key in rows[0]}
        for rows in zip(*ranks, strict=True)
    ]


def saved_bytes(layer: torch.nn.Module, x: Tensor, **options: object) -> int:
    """Whole storages are counted, once each, since a saved view keeps all of its own alive."""
    storages: Storages = {}
    with _noting(storages):
        layer(x, **options)
    return sum(storage.nbytes() for storage in storages.values())


def saved_in_blocks(model: torch.nn.Module, inputs: Mapping[str, object]) -> int:
    """The same for the blocks of one of diffusers' transformers, without the parameters."""
    storages: Storages = {}
    noting = _noting(storages)
    with contextlib.ExitStack() as hooks:
        for name in BLOCK_LISTS:
            for block in getattr(model, name, ()):
                hooks.enter_context(block.register_forward_pre_hook(lambda *_: noting.__enter__()))
                hooks.enter_context(
                    block.register_forward_hook(lambda *_: noting.__exit__(), always_call=True)
                )
        model(**inputs)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def _noting(storages: Storages) -> torch.autograd.graph.saved_tensors_hooks:
    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)


def _rank(rank: int, folder: Path, device: torch.device) -> None:
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, RANKS, rank)
    like = torch.empty(0, dtype=DTYPE, device=device)
    rows: list[Json] = []
    for backend in selection.NAMES:
        if error := selection.unsupported_reason(backend, like, HEAD_DIM):
            rows.append({"backend": backend, "reason": str(error)})
            continue
        for pattern in PATTERNS:
            for ranks in (1, RANKS):
                with seqfuse.use_backend(backend):
                    found = _growth(pattern, ranks, device)
                rows.append({"backend": backend, "pattern": pattern, "ranks": ranks, **found})
    (folder / f"{rank}.json").write_text(json.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()


def _growth(pattern: str, ranks: int, device: torch.device) -> Json:
    window, lengths = PATTERNS[pattern]
    parallel = seqfuse.SequenceParallel() if ranks > 1 else None
    layer = seqfuse.nn.SelfAttention(
        HEADS * HEAD_DIM, HEADS, window=window, qk_norm=True, parallel=parallel
    ).to(device, DTYPE)
    saved, inputs = [], []
    for length in (*lengths, lengths[-1]):
        x = torch.randn(1, length // ranks, layer.dim, device=device, dtype=DTYPE)
        sizes, builds = (x.shape[1],) * ranks if parallel else None, TABLES.builds
        saved.append(saved_bytes(layer, x.requires_grad_(), shard_sizes=sizes))
        inputs.append(x.nbytes)
    ratio = (saved[1] - saved[0]) / (inputs[1] - inputs[0])
    return {"ratio": ratio, "rebuilt": TABLES.builds - builds}
