import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import seqfuse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_importing_loads_neither_triton_nor_dynamo():
    python(
        "import sys, seqfuse.compat.opensora\n"
        "assert not {'triton', 'torch._dynamo'} & {*sys.modules}"
    )


def test_the_torch_backend_works_without_triton():
    python("""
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_run_and_their_links_lead_somewhere(page):
    """A snippet that needs several ranks says so by naming torchrun."""
    text, names = page.read_text(), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "torchrun" not in snippet:
            exec(snippet, names)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
