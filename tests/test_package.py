import doctest
import importlib
import os
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from tests.support.environment import run_code
from tests.support.ranks import on_ranks

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_importing_loads_neither_triton_nor_dynamo_nor_an_extra():
    run_code(
        "import sys, seqfuse\n"
        "assert callable(seqfuse.integrations.diffusers.parallelize)\n"
        "import seqfuse.compat.opensora\n"
        "unwanted = {'triton', 'torch._dynamo', 'diffusers', 'flash_attn', 'matplotlib'}\n"
        "assert not unwanted & {*sys.modules}"
    )


def test_the_torch_backend_works_without_triton():
    run_code("""
import sys
sys.modules["triton"] = None
import pytest, seqfuse, torch
q = torch.ones(1, 3, 1, 8)
assert torch.equal(seqfuse.attention(q, q, q), q)
with seqfuse.use_backend("fused"), pytest.raises(RuntimeError, match="needs Triton"):
    seqfuse.attention(q, q, q)
""")


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(seqfuse.__path__, "seqfuse.")]
    modules = [importlib.import_module(name) for name in names if ".kernels" not in name]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


def ranks_for(snippet):
    """A snippet that needs several ranks starts with its torchrun command, as a comment."""
    command = re.match(r"# torchrun(?:.*--nproc.per.node.(\d+))?", snippet)
    return int(command[1] or 2) if command else None


def _run(snippets):
    names = {"__name__": "__main__"}
    for snippet in snippets:
        exec(snippet, names)


def _takes_cpu_tensors(backend=""):
    assert "gloo" in backend, "on a machine with GPUs, this group would have NCCL alone"


def _run_on_rank(snippets):
    """As under torchrun, except that the pool's process group exists already and is kept."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    with (
        mock.patch.dict(
            os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size
        ),
        mock.patch("torch.distributed.init_process_group", _takes_cpu_tensors),
        mock.patch("torch.distributed.destroy_process_group"),
    ):
        threads = torch.get_num_threads()
        _run(snippets)
    if "accelerate" in sys.modules:  # a snippet may have set it up for the whole process
        sys.modules["accelerate"].state.AcceleratorState._reset_state(reset_partial_state=True)
        torch.set_num_threads(threads)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page):
    """A snippet may use the names of those above it that have no torchrun, or as many ranks."""
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    needs = [ranks_for(snippet) for snippet in snippets]
    _run(snippet for snippet in snippets if ranks_for(snippet) is None)
    for size in set(needs) - {None}:
        so_far = snippets[: len(needs) - needs[::-1].index(size)]
        on_ranks(size, _run_on_rank, [one for one in so_far if ranks_for(one) in (None, size)])


def test_whatever_starts_nccl_asks_for_a_high_priority_stream():
    folders = "bench", "docs", "examples", "seqfuse"
    files = [path for name in folders for path in (ROOT / name).rglob("*.[pm][yd]")]
    texts = {str(path.relative_to(ROOT)): path.read_text() for path in files}
    starting = [n for n, t in texts.items() if "init_process_group(" in t and 'nccl"' in t]
    assert {"bench/link.py", "docs/parallel.md", "seqfuse/tools/check.py"} <= set(starting)
    assert [name for name in starting if "TORCH_NCCL_HIGH_PRIORITY" not in texts[name]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_no_test_module_imports_another():
    """What several need belongs in `tests/support`."""
    importing = re.compile(r"^\s*from tests[\w.]*(\.test_| import .*\btest_)", re.MULTILINE)
    files = Path(__file__).parent.rglob("*.py")
    assert [file.name for file in files if importing.search(file.read_text())] == []
