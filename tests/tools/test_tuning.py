"""Tuning with a timer of our own, since an interpreted kernel's time means nothing."""

import json
import multiprocessing
import os
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch

import seqfuse
from bench import tune as bench_tune
from bench.workloads import Workload
from seqfuse.kernels.runtime import launch, tuning_file
from seqfuse.kernels.runtime.tiles import Problem, Tile, candidates, default_tile
from seqfuse.kernels.runtime.tuning_file import Tuned
from seqfuse.ops import strategies
from seqfuse.tools import tuning
from tests.support import DEVICE
from tests.support.cases import Case, check_block
from tests.support.compare import evaluate
from tests.support.ranks import on_ranks

CASE = Case((3, 4), samples=1, heads=1, dtype=torch.float16, window=(-1, 2), norm=True)
PROBLEM = Problem("streaming_forward", 90, 2, 72, 1024, False, 0, False, False)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_file, "SHIPPED", tmp_path / "shipped.json")
    with bench_tune.tuning_from(tmp_path / "deep" / "tuning.json"):
        yield tuning_file.location()


@pytest.fixture
def tiles():
    """The (kernel, tile) of each launch."""
    seen, real = [], launch.Launcher.run

    def run(self, kernel, tile, *rest):
        real(self, kernel, tile, *rest)
        seen.append((kernel.fn.__name__, tile))

    with mock.patch.object(launch.Launcher, "run", run):
        yield seen


def timer_that_prefers(tiles, cost):
    def timer(function):
        tiles.clear()
        function()
        return cost(list(tiles))

    return timer


def one_launch_of_four_warps(launches):
    names = [name for name, _ in launches]
    return (
        1.0
        if len(names) > 1 and "block_forward" in names
        else 2.0 + sum(t.warps for _, t in launches or [(0, Tile(0, 9))])
    )


@pytest.mark.more
def test_auto_uses_the_winners_and_results_do_not_change(path, tiles):
    tensors, options = CASE.block(), CASE.options() | {"num_heads": 1}
    results, state = [], torch.get_rng_state()

    def step():
        results.append(evaluate(lambda **t: seqfuse.attention_block(**t, **options), tensors))

    timer = timer_that_prefers(tiles, one_launch_of_four_warps)
    winners = seqfuse.tune(step, timer=timer, report=lambda line: None)
    assert len(results) == 1
    assert torch.equal(state, torch.get_rng_state())
    assert list(winners.backends.values()) == ["fused"]
    assert tuning_file.read(path) == {tuning_file.device_name(DEVICE): winners}

    tiles.clear()
    check_block(replace(CASE, grid=(4, 9)), "auto")  # more tokens, in groups of the same bucket
    assert [name for name, _ in tiles] == [
        "block_forward",
        "linear_forward",
        "short_backward",
        "linear_forward",
    ]
    assert {tile.warps for _, tile in tiles} == {4}
    step()
    torch.testing.assert_close(*results, rtol=0.01, atol=0.02)


def test_wrong_and_oversized_candidates_are_discarded(path, tiles):
    from triton.runtime.errors import OutOfResources

    real, lines = launch.Launcher.run, []

    def faulty(self, kernel, tile, programs, arguments):
        if tile.rows == 128:
            raise OutOfResources(2, 1, "shared memory")
        real(self, kernel, tile, programs, arguments)
        if tile.warps == 8:
            arguments[3].data[0, -1] += 0.1  # one row of the output

    tensors = CASE.qkv()
    timer = timer_that_prefers(tiles, lambda launches: 1 / (1 + sum(t.warps for _, t in launches)))
    with mock.patch.object(launch.Launcher, "run", faulty):
        winners = seqfuse.tune(
            lambda: seqfuse.attention(**tensors), timer=timer, report=lines.append
        )
    assert list(winners.tiles.values()) == [Tile(64, 4)]
    assert sum("wrong numbers" in line for line in lines) == 1
    assert sum("out of resource" in line for line in lines) == 1


def test_what_crashed_before_is_left_out(tiles):
    tensors, winners, lines = CASE.block(), Tuned(), []
    (replica,) = tuning.replicas_of(lambda: seqfuse.attention_block(**tensors, num_heads=1))

    def attempt(name):
        return "it crashed" if name.startswith("fused") or "warps=8" in name else None

    tiles.clear()
    tuning.tune_replica(replica, winners, lines.append, lambda function: 1.0, attempt)
    assert {(name, tile.warps) for name, tile in tiles if "norm" not in name} == {
        ("short_forward", 4)
    }
    assert "  backend: discarded fused: it crashed" in lines
    assert list(winners.backends) == [replica.layer]


def test_a_winner_that_is_wrong_in_another_call_gives_way_to_the_default(tiles):
    tensors, real = CASE.qkv(), launch.Launcher.run
    (replica,) = tuning.replicas_of(lambda: seqfuse.attention(**tensors))
    winners = Tuned()
    tuning.tune_replica(replica, winners, print, lambda function: 1.0)
    ((problem, default),) = winners.tiles.items()
    winners.tiles[problem] = wrong = candidates(problem)[1]

    def faulty(self, kernel, tile, programs, arguments):
        real(self, kernel, tile, programs, arguments)
        if tile == wrong:
            arguments[3].data[0, -1] += 0.1

    with mock.patch.object(launch.Launcher, "run", faulty):
        tuning.tune_replica(replica, winners, print, lambda function: 1.0)
    assert winners.tiles == {problem: default}


def tune_a_shard(path):
    tensors, parallel = replace(CASE, heads=3).block(), seqfuse.SequenceParallel(strategy="heads")
    with bench_tune.tuning_from(path):
        winners = seqfuse.tune(
            lambda: seqfuse.attention_block(**tensors, num_heads=3, parallel=parallel),
            timer=lambda function: 1.0,
            report=lambda line: None,
        )
    return list(winners.backends)


def test_ranks_tune_their_heads_of_the_whole_sequence(path):
    (layer,), _ = on_ranks(2, tune_a_shard, path)
    assert (layer.length, layer.projections) == (32, False)  # 24 tokens
    assert layer in tuning_file.read(path)[tuning_file.device_name(DEVICE)].backends


def replica_of_windows():
    case, replicas = Case((3, 8), window=(-1, 2), rope="adjacent", rope_shape=(6, 8, 1, 16)), []
    parallel = seqfuse.SequenceParallel(strategy="windows")
    with strategies.observed(lambda *seen: replicas.append(tuning.Replica.of(*seen))):
        seqfuse.attention_block(**case.block(), **case.options(), num_heads=2, parallel=parallel)
    replicas[0].fill()
    return replicas[0].layer.projections, replicas[0].results("torch")["output 0"].shape


def test_ranks_tune_the_whole_layer_on_their_share_of_the_windows():
    assert on_ranks(2, replica_of_windows) == [(True, (2, 6, 4, 32))] * 2


def save_many(path, first):
    for head_dim in range(first, first + 10):
        problem = replace(PROBLEM, head_dim=head_dim)
        tuning_file.save(path, torch.device("cpu"), Tuned({problem: default_tile(problem)}))


def test_writers_lose_nothing_and_readers_never_see_half_a_file(path):
    context = multiprocessing.get_context("forkserver")
    writers = [context.Process(target=save_many, args=(path, first)) for first in (1, 11, 21)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        tuning_file.read(path)
    assert len(tuning_file.read(path)["cpu"].tiles) == 30


VERSION_1 = """{"format": "seqfuse-tuning", "version": 1, "devices": {"cpu": {
 "tiles": [{"for": {"kernel": "streaming_forward", "arch": 90, "itemsize": 2, "head_dim": 72,
                    "length": 1024, "indirect": false, "bias_itemsize": 0, "dropout": false,
                    "shared_keys": false},
            "use": {"rows": 64, "warps": 4, "step": 32, "stages": 2, "columns": 0}}],
 "backends": [{"for": {"projections": true, "dtype": "bfloat16", "head_dim": 72, "length": 16,
                       "indirect": true, "transforms": true, "masks": false, "training": true},
               "use": "fused"}]}}}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_version_1_opens_whole(encoding, tmp_path):
    (tmp_path / "file").write_text(VERSION_1, encoding=encoding, newline="\r\n")
    (tables,) = tuning_file.read(tmp_path / "file").values()
    assert tables.tiles == {PROBLEM: Tile(64, 4, 32, 2)}
    assert list(tables.backends.values()) == ["fused"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0\xff",
        "[1]",
        "[" * 100_000,
        json.dumps({"tiles": []}),
        VERSION_1[:200],
        *(
            VERSION_1.replace(*change)
            for change in [
                ('"version": 1', '"version": 2'),
                ('"rows": 64', '"rows": 60'),
                ('"rows": 64', '"rows": "64"'),
                ('"step": 32', '"step": 0'),
                ('"streaming_forward"', '"other"'),
                ('"fused"', '"cuda"'),
                ('"use"', '"tile"'),
            ]
        ),
    ],
    ids=range(13),
)
def test_a_bad_file_gives_one_warning_and_is_not_lost(text, path):
    path.parent.mkdir()
    path.write_text(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_block(CASE, "auto")
        check_block(CASE, "triton")
    assert [str(path) in str(warning.message) for warning in caught] == [True]
    assert tuning_file.tuned(DEVICE) == Tuned()
    tuning_file.save(path, DEVICE, Tuned({PROBLEM: Tile(64, 4, 32, 2)}))
    assert PROBLEM in tuning_file.tuned(DEVICE).tiles
    assert [kept.read_text() for kept in path.parent.glob("*.unread")] == [text]


def test_a_path_in_no_home_gives_one_warning_and_the_defaults(path):
    os.environ["SEQFUSE_TUNING_FILE"] = "~no-such-user/x.json"  # `path` restores it
    with pytest.warns(match="no such home") as caught:
        check_block(CASE, "triton")
    assert len(caught) == 1
    assert tuning_file.tuned(DEVICE) == Tuned()


@pytest.mark.parametrize("mistake", [{"dtype": "bf16"}, {"length": 30}])
def test_an_entry_that_cannot_match_gives_one_warning_and_the_others_apply(mistake, path):
    layer = tuning_file.Layer(True, "bfloat16", 72, 16, True, True, False, True)
    tuning_file.save(path, DEVICE, Tuned({}, {replace(layer, **mistake): "torch", layer: "fused"}))
    with pytest.warns(match=f"{next(iter(mistake))} is never") as caught:
        backends = tuning_file.tuned(DEVICE).backends
    assert len(caught) == 1
    assert backends[layer] == "fused"


def test_a_file_from_another_gpu_gives_a_warning(path):
    tuning_file.save(path, torch.device("cpu"), Tuned({PROBLEM: Tile(64, 4, 32, 2)}))
    with mock.patch("torch.cuda.get_device_name", return_value="B"), pytest.warns(match="not on B"):
        assert tuning_file.tuned(torch.device("cuda", 0)) == Tuned()


def test_the_shipped_table_opens_and_holds_only_gpus():
    assert tuning_file.SHIPPED.is_file()
    assert "cpu" not in tuning_file.read(tuning_file.SHIPPED)


def test_a_users_file_over_this_model_over_its_architecture(path):
    first, second, third = (replace(PROBLEM, head_dim=n) for n in (32, 64, 72))
    sibling, model, user = (Tile(64, 4, 32, stages) for stages in (2, 3, 4))
    layer = tuning_file.Layer(True, "bfloat16", 72, 16, True, True, False, True)
    shipped = {
        "H200": Tuned({second: model, third: model}),
        "H100": Tuned(dict.fromkeys([first, second, third], sibling), {layer: "fused"}),
        "A100": Tuned({replace(first, arch=80): sibling}, {layer: "triton"}),
    }
    tuning_file.write(tuning_file.SHIPPED, shipped)
    path.parent.mkdir()
    tuning_file.write(path, {"H200": Tuned({third: user})})

    def on(name, capability, own_file):
        gpu = {"get_device_name": lambda _: name, "get_device_capability": lambda _: capability}
        with bench_tune.tuning_from(own_file), mock.patch.multiple(torch.cuda, **gpu):
            return tuning_file.tuned(torch.device("cuda", 0))

    tiles = {first: sibling, second: model, third: user}
    assert on("H200", (9, 0), path) == Tuned(tiles, {layer: "fused"})
    assert on("H200", (9, 0), None) == Tuned(tiles | {third: model}, {layer: "fused"})
    assert on("B200", (10, 0), None) == Tuned()
    assert tuning_file.shipped(torch.device("cpu")) == Tuned()


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize("arch", [80, 86, 90])
def test_every_candidate_can_be_saved(arch, itemsize, path):
    from seqfuse.kernels.runtime.tiles import KERNELS

    for kernel in KERNELS:
        for head_dim, length in ((16, 1), (72, 128), (256, 16), (128, 4096)):
            problem = Problem(kernel, arch, itemsize, head_dim, length, True, 0, False, False)
            assert all(tuning_file._usable(tile, problem) for tile in candidates(problem)), problem


def test_refusals(path):
    q = torch.ones(1, 2, 1, 8)
    with pytest.raises(ValueError, match="nothing to tune"):
        seqfuse.tune(lambda: None)
    with pytest.raises(RuntimeError, match="needs tensors on a GPU"):
        seqfuse.tune(lambda: seqfuse.attention(q, q, q))
    assert not path.exists()


@pytest.mark.slow
def test_the_benchmark_times_both_settings(tmp_path, tiles):
    workload = Workload("tiny", 1, (5,), None, 16, 1, False, None)
    timer = timer_that_prefers(tiles, one_launch_of_four_warps)
    times = bench_tune.compare(workload, DEVICE, tmp_path / "tuning.json", 1, timer)
    assert set(times) == {"default", "tuned"}
    assert tiles[-4][0] == "block_forward"
