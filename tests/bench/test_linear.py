"""The linear benchmark. Bytes and the verdicts' logic are asserted; times are not."""

import json

import pytest
import torch
import torch.distributed as dist

from bench import linear
from bench.__main__ import main
from bench.link import Link
from tests.support.link import needs_namespace
from tests.support.ranks import on_ranks

SMALL = ["--size", "256", "256", "--split-width", "32", "--repeats", "1", "--emulate"]


def race():
    end = Link(dist.get_rank(), 2, torch.device("cpu"), None, None)
    return list(linear.pair_rows(linear.race(end, 8, 4, 1)))


def test_the_contenders_agree_and_a_real_link_has_no_targets():
    rows = on_ranks(2, race)[0]
    assert len(rows) == 6 and all(found["value"] > 0 and found["met"] is None for found in rows)


@pytest.mark.slow
@needs_namespace
def test_the_pair_and_the_halves(tmp_path, capsys):
    assert main(["linear", *SMALL, "--out", str(tmp_path / "linear.json")]) in (0, 1)
    printed, sent = capsys.readouterr().out, json.loads((tmp_path / "linear.json").read_text())
    assert "(at least 1.20x)" in printed and "x the bytes" in printed
    assert printed.count("B plus W over one backward") == 2
    sent = sent["race"]["bytes"]
    assert sent[linear.OURS] == pytest.approx(4 * 256 * 256 * 4, rel=0.05)
    assert sent[linear.SERIAL] == pytest.approx(sent[linear.OURS], rel=0.05)


def test_verdicts(capsys):
    seconds = {linear.COMPUTE: [1], linear.OURS: [1], linear.SERIAL: [1.3], linear.PYTORCH: [1.3]}
    result = {"rate": 4, "bytes": {linear.OURS: 2, linear.PYTORCH: 3}, "seconds": seconds}
    *_, share, serial, pytorch = linear.pair_rows(result)
    assert (share["met"], serial["met"], pytorch["met"]) == (True, True, False)
    assert "1.50x the bytes" in pytorch["what"]
    assert [found["met"] for found in linear.pair_rows({"wrong": "it differs"})] == [False]
    assert main(["linear", "--ranks", "3"]) == 2 and "--ranks (3)" in capsys.readouterr().err
