"""The benchmark of the patterns on tiny shapes. Nothing here asserts a speed."""

import json
import sys
from types import SimpleNamespace

import pytest

import seqfuse
from bench import measure, patterns
from bench.__main__ import main
from tests.support import DEVICE
from tests.support import patterns as definitions

TINY = patterns.Workload((4, 8, 8), (2, 16), seqfuse.Neighborhood((2, 4, 4), (1, 2, 2)))


@pytest.fixture(autouse=True)
def _single_calls(monkeypatch):
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 1e-9)


def rows(*peers):
    return {row["what"]: row for row in patterns.race("tiny", TINY, peers, DEVICE, 2)}


def test_a_peer_is_timed_only_if_it_is_there_and_right(monkeypatch):
    def na3d(q, k, v, kernel_size, stride, dilation, is_causal):
        pattern = seqfuse.Neighborhood(kernel_size, stride, dilation, is_causal)
        return definitions.attention(q, k, v, pattern=pattern)

    monkeypatch.setitem(sys.modules, "natten", SimpleNamespace(na3d=na3d))
    assert len(rows("natten")["tiny, forward+backward, speed over natten"]["samples"]) == 2
    sys.modules["natten"].na3d = lambda q, k, v, **_: q + k + v
    assert rows("natten")["tiny, forward, natten"]["met"] is False
    monkeypatch.setitem(sys.modules, "natten", None)
    found = rows("dense", "natten")
    assert "does not import" in found["tiny, forward, natten"]["reason"]
    assert "tiny, forward, speed over dense" in found


@pytest.mark.slow
def test_flex_attention_agrees():
    assert "tiny, forward, speed over flex" in rows("flex")


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "SHORT", (3, 8, 8))
    monkeypatch.setattr(patterns, "LONG", (30, 8, 8))
    out = tmp_path / "patterns.json"
    assert main(["patterns", "--rows", "blocks", "growth", "--repeats", "1", "--out", str(out)]) < 2
    *counted, memory, time = json.loads(out.read_text())["rows"]
    assert [row["met"] for row in counted if row["unit"] != "seconds"] == [True] * 4
    assert memory["value"] > 1 and time["what"].endswith("time")
