"""The example with a pretrained ViT, which downloads its checkpoint."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "convert_vit.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "3"]


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "shards"), [([], [197]), (TORCHRUN, [66, 66, 65])])
def test_the_logits_are_reproduced(launcher, shards):
    done = subprocess.run([sys.executable, *launcher, EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("(OK)") == len(shards)
    for rank, length in enumerate(shards):
        assert f"rank {rank}: {length} of 197 tokens" in done.stdout
