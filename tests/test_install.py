"""Builds and installs the package as a user would, and runs it away from the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import seqfuse
from tests.support import DEVICE, ON_GPU

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
METADATA = f"seqfuse-{seqfuse.__version__}.dist-info"
LAYER = """
import importlib.util, sys, torch, seqfuse
assert seqfuse.__file__.startswith(sys.prefix), seqfuse.__file__
assert not any(map(importlib.util.find_spec, ["diffusers", "pytest", "tests", "bench"]))

layer = seqfuse.nn.SelfAttention(32, 2, window=(-1, 2), qk_norm=True).to(sys.argv[1])
x = torch.randn(1, 3, 5, 32, device=sys.argv[1], requires_grad=True)

def run(backend):
    with seqfuse.use_backend(backend):
        y = layer(x)
    return y, torch.autograd.grad(y.sum(), (x, *layer.parameters()))
"""
FUSED = """
from seqfuse.kernels.runtime.launch import recording
with recording() as launches:
    torch.testing.assert_close(run("fused"), run("torch"), atol=1e-4, rtol=1e-4)
assert {"block_forward", "short_backward"} <= {*launches}, launches
"""
NO_TRITON = """
assert importlib.util.find_spec("triton") is None
torch.testing.assert_close(run("auto"), run("torch"))
run("fused")
"""


def run(*command, cwd=None, status=0, **variables):
    hidden = ("PYTHONPATH", "TRITON_INTERPRET")
    env = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit. A build in the checkout could pick up an earlier `build/`."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    (path,) = folder.iterdir()
    return path


def dependencies(package, extras, found):
    """The installed distributions that `package` needs, directly or not, added to `found`."""
    for need in map(Requirement, package.requires or []):
        wanted = not need.marker or any(need.marker.evaluate({"extra": e}) for e in ("", *extras))
        if wanted and (key := (need.name, *need.extras)) not in found:
            found[key] = importlib.metadata.distribution(need.name)
            dependencies(found[key], need.extras, found)
    return found


def environment(folder, wheel, source, without=None):
    """A new one with `source` installed. Only what the wheel asks for is linked in from ours."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    ours = importlib.metadata.PathDistribution(zipfile.Path(wheel, f"{METADATA}/"))
    for package in dependencies(ours, (), {}).values():
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if package.name != without and not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    return folder / "bin"


def test_the_wheel_holds_the_package_and_nothing_else(wheel, repository):
    assert wheel.name.endswith("-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = run("git", "ls-files", "seqfuse", cwd=repository).split()
    assert {name for name in names if not name.startswith(f"{METADATA}/")} == set(sources)
    data = {
        "seqfuse/py.typed",
        "seqfuse/kernels/runtime/tuned.json",
        f"{METADATA}/licenses/LICENSE",
    }
    assert data <= names


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_checks_itself_and_runs_a_fused_layer(source, wheel, repository, tmp_path):
    source = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    tools = environment(tmp_path / "env", wheel, source)
    run(sys.executable, "-m", "pip", "--python", tools / "python", "check")
    table = run(tools / "seqfuse", "check", cwd=tmp_path).splitlines()
    assert any(row.startswith("fused") and row.endswith(" ok") for row in table), table
    interpreted = {} if ON_GPU else {"TRITON_INTERPRET": "1"}
    run(tools / "python", "-c", LAYER + FUSED, DEVICE, cwd=tmp_path, **interpreted)


def test_without_triton_the_torch_backend_works(wheel, tmp_path):
    tools = environment(tmp_path / "env", wheel, wheel, without="triton")
    table = run(tools / "seqfuse", "check", cwd=tmp_path).splitlines()
    assert any(row.startswith("torch") and row.endswith(" ok") for row in table), table
    output = run(tools / "python", "-c", LAYER + NO_TRITON, DEVICE, cwd=tmp_path, status=1)
    assert "needs Triton" in output.splitlines()[-1]

    ask = "import torch, seqfuse; seqfuse.integrations.diffusers.parallelize(torch.nn.Identity())"
    assert "the diffusers extra" in run(tools / "python", "-c", ask, cwd=tmp_path, status=1)
