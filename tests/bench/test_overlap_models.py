"""`bench overlap --model`. Outputs, bytes and verdicts are asserted; times are not."""

import json
from unittest import mock

import pytest
import torch

from bench.__main__ import main
from bench.overlap import model_rows, model_timing, rows, timing
from bench.overlap.layers import Shard
from bench.overlap.models import BLOCKS
from bench.saved import saved_in_blocks
from tests.bench.overlap_cases import LAYER, SMALL, real_link
from tests.support.link import needs_namespace
from tests.support.ranks import on_ranks


@pytest.mark.slow
@needs_namespace
def test_both_models_agree_with_one_device_and_use_the_link(tmp_path):
    out = tmp_path / "overlap.json"
    assert main(["overlap", *SMALL, "--model", "wan", "flux", "--out", str(out)]) in (0, 1)
    run = json.loads(out.read_text())
    assert list(run["races"]) == ["wan model, forward", "flux model, forward"]
    for race in run["races"].values():
        for found in (race["contenders"][name] for name in ("seqfuse", "diffusers")):
            assert found["error"] < 1e-5
            assert 0.95 < found["bytes"] / (BLOCKS * race["formula_bytes"]) < 1.2
    assert sum(row["what"].endswith("seqfuse, hidden") for row in run["rows"]) == 2
    assert [row["met"] for row in run["rows"] if "saved" in row["what"]] == [True] * 4


def _race_with_a_wrong_model():
    link, expected = real_link(), torch.ones(3)
    outputs = {"seqfuse": expected, "diffusers": expected + link.rank}
    models = {name: mock.Mock(**{"run.return_value": y}) for name, y in outputs.items()}
    return model_timing._race(link, Shard(LAYER, link), models, expected, "forward", 1)


@pytest.mark.more
def test_a_model_that_is_wrong_on_one_rank_fails_and_is_not_compared():
    race = on_ranks(2, _race_with_a_wrong_model)[0]
    found = {row["what"].split(", ", 2)[2]: row for row in model_rows.of_race("wan", "", race)}
    assert found["diffusers"]["met"] is False
    assert "seqfuse, time" in found and not any("speed" in what for what in found)


def test_verdicts():
    def timed(slow):
        return {"bytes": 4, "free": [10], "slow": [slow], "transfer": [4]}

    contenders = {timing.COMPUTE: {"free": [2]}, "seqfuse": timed(11), "diffusers": timed(13.2)}
    race = {"rate": 1, "formula_bytes": 1, "contenders": contenders}
    saved = {"rank": 60, "stock": 120, "converted": 80}
    found = *model_rows.of_race("wan", "forward", race), *model_rows.of_saved("wan", saved, 2)
    lines = "\n".join(map(rows.describe, found))
    assert "as a share of that: 50% (at least 45%, at most 55%): met" in lines
    assert "seqfuse, hidden: 75% (at least 85%): MISSED" in lines
    assert "seqfuse over diffusers: 1.20x (at least 1.15x): met" in lines
    assert "in diffusers: 1.00x (at most 1.25x): met" in lines
    assert "after convert: 1.50x (at most 1.25x): MISSED" in lines


def test_only_the_blocks_activations_count_and_each_once():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

        def forward(self, x):
            x = x.sin()
            return (self.blocks[0](x) + self.blocks[1](x)).exp()

    x = torch.randn(3, 4, requires_grad=True)
    assert saved_in_blocks(Model(), {"x": x}) == x.nbytes


@pytest.mark.parametrize("bad", [["--heads", "1"], ["--width", "28"], ["--width", "16"]])
def test_sizes_that_a_model_cannot_have_are_refused(bad, capsys):
    assert main(["overlap", *SMALL, "--model", "wan", *bad]) == 2
    assert "with --model" in capsys.readouterr().err


def test_rows_are_refused_beside_a_model(capsys):
    with pytest.raises(SystemExit):
        main(["overlap", "--model", "wan", "--rows", "heads"])
    assert "not allowed with" in capsys.readouterr().err
