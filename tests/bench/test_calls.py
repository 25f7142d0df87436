import json

from bench import calls, measure
from bench.__main__ import main


def test_each_ratio_is_judged_by_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "seconds", lambda step, device, calls=1: (step(), 1.0)[1])
    monkeypatch.setitem(calls.LIMITS, "MultiheadAttention", (2.5, 0.9))
    out = tmp_path / "calls.json"
    assert main(["calls", "--repeats", "2", "--out", str(out)]) == 1
    rows = json.loads(out.read_text())["rows"]
    assert [(row["ratio"], row["met"]) for row in rows] == [
        (1, True),
        (1, False),
        (1, True),
        (1, True),
    ]
