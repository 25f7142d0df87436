"""The overlap benchmark. Bytes and the order of events are asserted; times are not."""

import json
import sys
from dataclasses import replace
from unittest import mock

import pytest

from bench.__main__ import main
from bench.overlap import command, rows, sparse, timeline, timing, traffic
from bench.overlap.layers import Shard
from tests.bench.overlap_cases import LAYER, SMALL, real_link
from tests.support.link import needs_namespace
from tests.support.ranks import on_ranks


def run_of(tmp_path, *arguments):
    out = tmp_path / "overlap.json"
    assert main(["overlap", *SMALL, *arguments, "--out", str(out)]) in (0, 1)
    return json.loads(out.read_text())


@pytest.mark.more
@needs_namespace
def test_rows_and_timeline_on_the_emulated_link(tmp_path, capsys):
    run = run_of(tmp_path, "--rows", "heads", "timeline", "--passes", "forward")
    assert "dense, forward, heads, hidden: " in capsys.readouterr().out
    assert (tmp_path / "overlap.png").read_bytes().startswith(b"\x89PNG")
    race = run["races"]["dense, forward"]
    assert race["formula_bytes"] == 2 * 4 * 128 * 128 // 2 * 4
    assert 1 < race["contenders"]["heads"]["bytes"] / race["formula_bytes"] < 1.1
    found = race["timelines"]["chunks=1"]
    assert sum(transfer["bytes"] for transfer in found["transfers"]) == race["formula_bytes"]
    dispatch, combine = found["transfers"]
    for rank in found["ranks"]:
        steps = {step["name"]: step for step in rank["steps"]}
        assert steps["pack 0"]["end"] < dispatch["start"] < steps["work 0"]["start"]
        assert steps["work 0"]["end"] < combine["start"] < combine["end"]


@pytest.mark.slow
@needs_namespace
def test_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "BYTES_GRID", (4, 23, 40))
    found = run_of(tmp_path)["rows"]
    for name, layers in {"heads": 3, "compiled": 1, "windows": 1, "ring": 1, "halo": 1}.items():
        assert sum(row["what"].endswith(f"{name}, hidden") for row in found) == 2 * layers
    assert all("optional" in row["reason"] for row in found if "reason" in row)
    assert [row["value"] for row in found if "temporal" in row["what"]] == [0, 0]
    assert [row["value"] for row in found if "second call" in row["what"]] == [0, 0]
    assert [row["met"] for row in found if "over the formula" in row["what"]] == [True, True]


def race_on_a_real_link():
    contender = Shard.contender

    def one_is_wrong(shard, name):
        return (lambda x: 2 * shard.ours("heads")(x)) if name == "auto" else contender(shard, name)

    wanted = dict.fromkeys(["heads", "auto", "deepspeed"], command.BOTH)
    with (
        mock.patch.object(Shard, "contender", one_is_wrong),
        mock.patch.dict(sys.modules, deepspeed=None),
    ):
        return timing.race(real_link(), LAYER, "forward+backward", wanted, 2, False)


def test_a_real_link_a_wrong_contender_and_a_missing_one():
    race = on_ranks(2, race_on_a_real_link)[0]
    heads = race["contenders"]["heads"]
    assert heads["bytes"] == race["formula_bytes"]
    assert [len(heads[kind]) for kind in ("free", "slow", "transfer")] == [2, 2, 2]
    found = {row["what"].split(", ", 2)[2]: row for row in rows.of_race("dense", "forward", race)}
    assert found["auto"]["met"] is False
    assert found["deepspeed"]["met"] is None
    assert "DeepSpeed is optional" in rows.describe(found["deepspeed"])


def bytes_of_two_streams():
    joint = replace(LAYER, qk_norm=True, rope=(4, 0, 0), text=3)
    return traffic.count(real_link(), [(joint, 1, "heads", "forward+backward")])[0]


def test_two_streams_send_their_formula():
    found = on_ranks(2, bytes_of_two_streams)[0]
    assert found["bytes"] == found["formula_bytes"]


def sparse_measures():
    with mock.patch.multiple(sparse, GRID=(1, 2, 40), CACHED_FRAMES=3):
        race = sparse.race(real_link(), replace(LAYER, grid=sparse.GRID), "forward+backward", 2)
        return race, sparse.count(real_link(), 2, 4)


def test_the_halo_and_the_cache_are_measured():
    race, sent = on_ranks(2, sparse_measures)[0]
    assert race["agrees"] and len(timing.hidden_shares(race)) == 2
    assert sent["halo forward+backward"] == 2 * sent["halo forward"] == 2 * 6 * 2 * 2 * 8 * 4
    assert sent["cached 3"] == sent["cached 1"] == sent["heads forward"]


def count_flops():
    return traffic.count(real_link(), [(replace(LAYER, window=(-1, 2, 4)), 1, "heads", "forward")])


def test_flops_are_those_of_the_layer():
    flops = sum(n * 8 * 16**2 + n**2 * 4 * 16 for n in (16, 8))
    assert on_ranks(2, count_flops)[0][0]["flops"] == [flops // 2] * 2


def test_shares_and_verdicts():
    def timed(slow):
        return {"bytes": 5, "free": [10, 11, 10], "slow": slow, "transfer": [5] * 3}

    contenders = {
        timing.COMPUTE: {"free": [10] * 3},
        "heads": timed([10.5, 11.5, 20]),
        "compiled": timed([11.5, 12.5, 11.5]),
        "deepspeed": {"slow": [14.7, 16.1, 16]},
    }
    race = {"rate": 1, "formula_bytes": 5, "contenders": contenders}
    lines = "\n".join(map(rows.describe, rows.of_race("dense", "forward", race)))
    assert "heads, hidden: 90% [-100% to 90%] (at least 85%): met" in lines
    assert "compiled, hidden: 70% [70% to 70%] (at least 80%): MISSED" in lines
    assert "heads over deepspeed: 1.40x [0.80x to 1.40x] (at least 1.30x): met" in lines


def test_many_rounds_are_shown_by_their_quartiles():
    assert rows.describe(rows.row("a", [90, 2, 3, 4, 5, 6, 0], "")) == "a: 4 [2 to 6]"


def test_a_transfer_starts_when_all_ranks_and_the_link_are_ready():
    found = timeline.transfers([[("a", 1, 0, 4), ("b", 1, 1, 8)], [("a", 2, 2, 5), ("b", 2, 3, 7)]])
    assert [(t["bytes"], t["start"], t["end"]) for t in found] == [(3, 2, 5), (3, 5, 8)]


@pytest.mark.parametrize("bad", [["--ranks", "1"], ["--ranks", "3"], ["--heads", "5"]])
def test_bad_sizes_are_refused(bad, capsys):
    assert main(["overlap", *SMALL, *bad]) == 2
    assert "must" in capsys.readouterr().err
