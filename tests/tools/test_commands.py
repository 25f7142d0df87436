import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from seqfuse.__main__ import main
from seqfuse.ops.backends import selection
from seqfuse.ops.backends.pytorch.backend import TorchBackend
from tests.support import ON_GPU, environment

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_check_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*torchrun, "-m", "seqfuse", "check"],
        cwd=ROOT,
        env=environment.without_interpreter(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"torch {torch.__version__.split('+')[0]}" in done.stdout
    assert "2 ranks" in done.stdout
    passed = {line.split()[0] for line in done.stdout.splitlines() if line.endswith(" ok")}
    assert passed >= {"auto", "fused", "triton", "torch"}


def test_check_fails_on_a_wrong_backend(capsys):
    real = TorchBackend._attend

    def wrong(self, inputs, result, spec):
        real(self, inputs, result, spec)
        result.out[:, 0] = 0

    with mock.patch.object(selection, "NAMES", ("torch", "auto")):
        with mock.patch.object(TorchBackend, "_attend", wrong):
            assert main(["check"]) == 1
        assert "FAILED" in capsys.readouterr().out
        assert main(["check"]) == 0


def test_tune(capsys, tmp_path, monkeypatch):
    from seqfuse.kernels.runtime import tuning_file

    monkeypatch.setenv("SEQFUSE_TUNING_FILE", str(tmp_path / "tuning.json"))
    with pytest.raises(SystemExit):
        main(["tune", "--heads", "7"])
    assert "num_heads must divide" in capsys.readouterr().err
    status = main(
        ["tune", "--grid", "4,8", "--window=-1,1", "--dim", "32", "--heads", "1", "--inference"]
    )
    assert (status == 0) == (tmp_path / "tuning.json").exists() == ON_GPU
    assert ("needs a GPU" in capsys.readouterr().err) != ON_GPU
    tuning_file.reload()


def test_plan_needs_no_process_group(capsys):
    layer = ["--grid", "30,45,80", "--window", "-1,8,8", "--dim", "1152", "--heads", "16"]
    assert main(["plan", *layer, "--ranks", "8", "--axis", "3"]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines[4:-2]}
    assert list(rows) == ["heads", "windows", "heads4xring2", "heads2xring4", "ring"]
    assert rows["heads"][1] == f"{4 * 13_500 * 1152 * 2 * 7 / 8 / 1e6:.1f}"
    assert lines[-1].startswith("auto picks windows")

    main(["plan", *layer, "--axis", "3", "--link", "nvlink,bandwidth=3"])
    assert float(capsys.readouterr().out.splitlines()[4].split()[5]) > 10 * float(rows["heads"][4])


@pytest.mark.parametrize(
    "arguments",
    ["--ranks 0", "--axis 4", "--link wifi", "--shard-sizes 1,2", "--key-heads 5", "--chunks 0"],
)
def test_plan_names_a_bad_argument(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["plan", *arguments.split()])
    assert arguments.split()[0].strip("-") in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "arguments",
    [
        "tune --dim 1048576",
        "tune --grid 100000,100000",
        "tune --heads 0",
        f"tune --window 1,1,{2**64}",
        f"plan --batch {2**60}",
        f"plan --dim {2**64}",
        f"plan --chunks {2**64}",
        f"plan --ranks {2**40}",
        f"plan --window 2,2,2 --shift 0,0,{2**64}",
    ],
)
def test_an_absurd_value_gets_one_line(arguments, capsys):
    with mock.patch("seqfuse.nn.SelfAttention", side_effect=MemoryError), pytest.raises(SystemExit):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert arguments.split()[-2].strip("-") in line
