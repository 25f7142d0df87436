"""Numbers produced by Open-Sora v1.3: outputs and all gradients."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open

import seqfuse
from seqfuse.compat import opensora
from tests.support import BACKENDS, DEVICE
from tests.support.ranks import on_ranks
from tests.support.sharded import average_gradients

FOLDER = Path(__file__).parents[3] / "shared" / "golden"
FILES = sorted(FOLDER.glob("*.safetensors"))
if not FILES:
    pytest.skip(f"Open-Sora's reference outputs are not in {FOLDER}", allow_module_level=True)


def read(path):
    with safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata()
        tensors = {name: file.get_tensor(name).to(DEVICE) for name in names}
    fields = ("init", "forward", "attrs", "rope", "parallel")
    return metadata | {name: json.loads(metadata[name]) for name in fields}, tensors


def section(tensors, prefix):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def replay(path, backend, opaque_rope):
    meta, tensors = read(path)
    if meta["rope"]:
        method = opensora.RotaryEmbedding(**meta["rope"]).rotate_queries_or_keys
        meta["init"]["rope"] = (lambda t, **kw: method(t, **kw)) if opaque_rope else method
    module = getattr(opensora, meta["class"])(**meta["init"]).to(DEVICE)
    module.load_state_dict(section(tensors, "state."))
    for name, value in meta["attrs"].items():
        setattr(module, name, value)
    inputs = {name: t.requires_grad_() for name, t in section(tensors, "input.").items()}

    with seqfuse.use_backend(backend):
        if meta["parallel"]:
            group, dim = dist.group.WORLD, meta["parallel"]["shard_dim"]
            opensora.set_sequence_parallel_group(group)
            shard = opensora.split_forward_gather_backward(inputs["x"], group, dim, "down")
            output = module(**inputs | {"x": shard}, **meta["forward"])
            output = opensora.gather_forward_split_backward(output, group, dim, "up")
        else:
            output = module(**inputs, **meta["forward"])
    output.backward(tensors["cotangent"])
    if meta["parallel"]:
        average_gradients(module)

    got = {"output": output} | {f"grad.input.{name}": t.grad for name, t in inputs.items()}
    got |= {f"grad.{name}": parameter.grad for name, parameter in module.named_parameters()}
    expected = {name: t for name, t in tensors.items() if name.startswith(("grad.", "output"))}
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


def run(path, *arguments):
    if parallel := read(path)[0]["parallel"]:
        on_ranks(parallel["world_size"], replay, path, *arguments)
    else:
        replay(path, *arguments)


@pytest.mark.more(except_for=6)
@pytest.mark.parametrize(
    "backend", [pytest.param(b, marks=pytest.mark.slow if b == "triton" else ()) for b in BACKENDS]
)
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden(path, backend):
    run(path, backend, False)


@pytest.mark.parametrize("path", [p for p in FILES if read(p)[0]["rope"]], ids=lambda p: p.stem)
def test_golden_with_a_rope_that_must_be_called(path):
    run(path, "torch", True)
