"""Patterns in the modules, under the compiler, and in the tools."""

import io
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import seqfuse
from seqfuse.__main__ import main
from seqfuse.tools import tuning
from tests.support import DEVICE
from tests.support.compare import evaluate
from tests.support.joint import check_joint
from tests.support.layers import randomised
from tests.support.pattern_calls import KINDS, draw_pattern
from tests.support.ranks import on_ranks

NEAR = seqfuse.Neighborhood(3)


def random_tensor(*shape):
    return torch.randn(shape).to(DEVICE)


def two_streams(strategy, first, backend="torch"):
    parallel = strategy and seqfuse.SequenceParallel(strategy=strategy)
    options = {"context_first": first, "qk_norm": True, "parallel": parallel}
    layer = randomised(seqfuse.nn.JointAttention(16, 2, context_dim=8, **options)).to(DEVICE)
    tensors = {"x": random_tensor(2, 40, 16), "context": random_tensor(2, 3, 8)}
    rope = seqfuse.Rope.sequence(43, 8, device=DEVICE)
    with seqfuse.use_backend(backend):
        for pattern in (NEAR, seqfuse.TopBlocks((2, 3), 0.4))[: 1 if strategy == "halo" else 2]:
            check_joint(layer, tensors, (23, 0, 17), pattern=pattern, grid=(8, 5), rope=rope)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("strategy", [None, "halo", "heads"])
def test_a_context_is_global(strategy, first):
    on_ranks(3, two_streams, strategy, first) if strategy else two_streams(None, first)


@pytest.mark.slow
def test_a_context_is_global_on_fused():
    two_streams(None, True, "fused")
    on_ranks(3, two_streams, "halo", False, "fused")


def compiled(kind, compiler, parallel=None):
    torch.compiler.reset()
    grid = (24,) if kind == "Packed" else (4, 6)
    options = draw_pattern(random.Random(1), kind, grid, 2, 2)
    layer = seqfuse.nn.SelfAttention(16, 2, **options, parallel=parallel, device=DEVICE)
    tensors = {"x": random_tensor(2, (12 if parallel else 24) + 2, 16)}
    if kind in ("Neighborhood", "window", "full"):
        tensors["relative_bias"] = random_tensor(2, 3, 5)

    def run(x, relative_bias=None):
        return layer(x, grid=grid, replicated=(2, 0), relative_bias=relative_bias)

    both = run, torch.compile(run, fullgraph=True, backend=compiler)
    assert_close(*(evaluate(function, tensors) for function in both))


@pytest.mark.more(except_for=2)
@pytest.mark.parametrize("kind", KINDS)
def test_compiled(kind):
    compiled(kind, "aot_eager")


@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param("aot_eager", marks=pytest.mark.more),
        pytest.param("inductor", marks=pytest.mark.slow),
    ],
)
def test_halo_compiled(compiler):
    on_ranks(2, compiled, "Neighborhood", compiler, seqfuse.SequenceParallel(strategy="halo"))


@pytest.mark.more(except_for=1)
@pytest.mark.parametrize(
    ("make", "values"),
    [
        (seqfuse.Packed, [[3, 9], [12, 0], [6, 6]]),
        (seqfuse.Packed.from_cu_seqlens, [[0, 3, 12], [0, 7, 12]]),
        (
            lambda kept: seqfuse.BlockSparse.from_mask(kept > 0, (6,)),
            [[[[[1, 0], [1, 1]]]], [[[[0, 1], [0, 0]]]]],
        ),
    ],
)
def test_new_values_compile_nothing(make, values):
    torch.compiler.reset()
    q, counter = random_tensor(1, 12, 2, 8), CompileCounterWithBackend("aot_eager")

    def run(given):
        return seqfuse.attention(q, q, q, pattern=make(given))

    fast = torch.compile(run, fullgraph=True, backend=counter)
    for given in torch.tensor(values).to(DEVICE):
        assert_close(fast(given), run(given))
    assert counter.frame_count == 1


@pytest.mark.more
def test_any_grid_in_one_graph_and_in_an_exported_program():
    torch.compiler.reset()
    layer = seqfuse.nn.SelfAttention(16, 2, pattern=NEAR).to(DEVICE)
    fast = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for grid, stance in (((4, 5), "default"), ((7, 6), "fail_on_recompile")):
        x = random_tensor(1, grid[0] * grid[1], 16)
        with torch.compiler.set_stance(stance):
            assert_close(fast(x, grid=grid), layer(x, grid=grid))
    x, file = x.unflatten(1, grid), io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), file)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), layer(x))


def tuned_on_shards():
    q, cache = random_tensor(1, 14, 4, 8), seqfuse.KVCache()
    parallel, flat = seqfuse.SequenceParallel(), {"grid": (4, 6), "replicated": (2, 0)}
    calls = [
        flat | {"pattern": NEAR, "relative_bias": random_tensor(4, 3, 3)},
        flat | {"pattern": seqfuse.BlockSparse(torch.randint(2, (1, 4, 2, 1)), (2, 6))},
        {"grid": (14, 2), "window": (2, 2), "bias": random_tensor(28)},
        {"cache": cache},
    ]
    for options in calls:
        (replica,) = tuning.replicas_of(
            lambda options=options: seqfuse.attention(q, q, q, parallel=parallel, **options)
        )
        replica.fill()
        assert replica.results("torch")["output 0"].isfinite().all()
    cache.commit()  # the model's own chunk, and not the replica's
    assert cache.nbytes == 2 * q.nbytes


def test_tuning_replicates_calls_with_patterns():
    on_ranks(2, tuned_on_shards)


def test_plan_shows_the_halo(capsys):
    layer = ["plan", "--grid", "30,48,80", "--axis", "3", "--ranks", "4", "--pattern"]
    assert main([*layer, "Neighborhood((3, 7, 7), stride=1)"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[4:-2]] == ["heads", "halo"]
    assert lines[5].split()[3] == f"{30 * 48 * 6 * 2 * 1152 * 2 / 1e6:.1f}"
    assert lines[-1].startswith("auto picks halo")
    main([*layer, "TopBlocks((4, 4, 4), 0.1)"])
    assert "auto picks heads" in capsys.readouterr().out
    for bad in ("print(1)", "Sliding(", "Sliding(x, 1)", "Sliding(1)", "Sliding((1, 1), 1)"):
        with pytest.raises(SystemExit):
            main([*layer, bad])
        assert "pattern" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal_rollout", "video_sparse_attention"])
def test_example(name):
    example = Path(__file__).parents[2] / "examples" / f"{name}.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "(OK)" in done.stdout
