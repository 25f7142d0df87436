"""The scaling benchmark. Bytes are exact, so their targets are asserted; times are not."""

import json
from dataclasses import replace

import pytest
import torch

from bench import measure, saved, scaling
from bench.__main__ import main
from tests.support import BACKENDS, DEVICE


def rows_of(tmp_path, *parts):
    out = tmp_path / "scaling.json"
    status = main(["scaling", "--parts", *parts, "--repeats", "1", "--out", str(out)])
    return status, [row for row in json.loads(out.read_text())["rows"] if "reason" not in row]


def test_saved_bytes_count_each_storage_once_and_whole():
    x = torch.ones(100, requires_grad=True)
    assert saved.saved_bytes(lambda x: (x[:2] * x[2:4]).exp(), x) == 400 + 8


@pytest.mark.slow
def test_saved_bytes_on_every_backend(tmp_path):
    status, rows = rows_of(tmp_path, "saved")
    assert status == 0
    for backend in BACKENDS:  # x, q, k, v and attention's output are the least
        assert sum(f" {backend}," in row["what"] and row["value"] >= 5 for row in rows) == 4


def test_growth_and_overhead(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 1e-9)
    for sizes in (scaling.DENSE, scaling.WINDOWED):
        monkeypatch.setitem(
            sizes, DEVICE.type, replace(scaling.TINY, window=sizes["cpu"].window and (2, 1))
        )
    _, rows = rows_of(tmp_path, "memory", "time", "overhead")
    assert {row["part"] for row in rows} == {"memory", "time", "overhead"}
    assert all(row["value"] > 1 for row in rows if row["part"] == "memory")
    assert {row["value"] for row in rows if "rebuilt" in row["what"]} == {0}

    monkeypatch.setattr(scaling, "TENFOLD_LIMIT", 1)
    assert rows_of(tmp_path, "memory")[0] == 1
