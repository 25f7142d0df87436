"""The layer benchmark on tiny shapes. Nothing here asserts a speed."""

import functools
import json
from dataclasses import replace

import pytest
import torch

from bench import attention, measure, peers, targets
from bench.__main__ import main
from bench.contenders import CONTENDERS, OURS, Contender
from bench.problem import PASSES, Problem
from bench.race import race
from bench.workloads import CPU_SIZE, CPU_TARGET, FULL_SIZE, TINY_SIZE, Workload
from tests.support import DEVICE, ON_GPU, flash_stand_in

RAGGED = Workload("ragged", 2, (3, 5, 6), (-1, 4, 4), 48, 2, True, (8, 8, 8))
TEMPORAL = replace(RAGGED, window=(-1, 1, 1), rope=(24, 0, 0))
PLAIN = replace(RAGGED, qk_norm=False, rope=None)


@pytest.fixture(autouse=True)
def _single_calls(monkeypatch):
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 1e-9)


def passes(workload, builders, dtype=torch.float32):
    return race(Problem(workload, DEVICE, dtype), builders, 2, lambda message: None)["passes"]


def named(*names):
    return {name: CONTENDERS[name] for name in names}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("workload", [RAGGED, TEMPORAL, PLAIN, replace(PLAIN, window=None)])
def test_contenders_agree(workload, dtype):
    for entries in passes(workload, named("auto", "eager", "mha", "floor"), dtype).values():
        assert {entry["status"] for entry in entries.values()} == {"ok"}, entries
        assert all(len(e["samples"]) == 2 and e["peak_bytes"] > 0 for e in entries.values())
        assert ("differs" in entries["mha"]) == workload.qk_norm
        assert "error" in entries["auto"] and "differs" in entries["floor"]


@pytest.mark.parametrize("name", ["wan-dense", "flux", "hunyuan"])
def test_diffusers_own_layers_agree(name):
    for entries in passes(TINY_SIZE[name], named("auto", "eager", "diffusers", "floor")).values():
        assert {entry["status"] for entry in entries.values()} == {"ok"}, entries
        assert "error" in entries["diffusers"]


@pytest.mark.parametrize("workload", [RAGGED, TEMPORAL])
def test_the_flash_attn_peer_agrees(workload):
    with flash_stand_in.installed():
        found = passes(workload, named("flash-attn"), torch.float16)
    assert [entries["flash-attn"]["status"] for entries in found.values()] == ["ok", "ok"]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_flex_peer_masks_its_padding():
    builders = {"flex": lambda problem: Contender(problem.plain(peers.flex_core(problem.windows)))}
    assert passes(RAGGED, builders)["forward"]["flex"]["status"] == "ok"


def altered(problem, **changes):
    workload = replace(problem.workload, **changes)
    windows = peers.Windows(workload, DEVICE)
    return Contender(peers.PlainLayer(workload, problem.layer, windows, peers.sdpa_core(windows)))


def test_a_wrong_contender_is_caught_and_not_timed():
    def with_layer(change):
        return lambda problem: Contender(functools.partial(change, altered(problem).layer))

    builders = {
        "window": functools.partial(altered, window=(-1, 4, 3)),
        "rope": functools.partial(altered, rope=None),
        "nan": with_layer(lambda layer, x: layer(x) * torch.nan),
        "gradient": with_layer(lambda layer, x: layer(x.detach() + (x - x.detach()) * 0.9)),
        "no gradient": with_layer(lambda layer, x: layer(x.detach())),
    }
    forward, both = passes(RAGGED, builders, torch.bfloat16).values()
    assert [entry["status"] for entry in forward.values()] == ["wrong"] * 3 + ["ok"] * 2
    assert all(entry["status"] == "wrong" and "seconds" not in entry for entry in both.values())
    assert "the gradient of x" in both["gradient"]["reason"]


def test_what_cannot_run_gives_its_reason():
    builders = named("flash-attn", "triton") | {"broken": lambda _: Contender(lambda x: x[9])}
    with flash_stand_in.replaced_by(None, None):
        entries = passes(RAGGED, builders)["forward"]
    assert "flash-attn does not import" in entries["flash-attn"]["reason"]
    assert entries["broken"]["reason"].startswith("IndexError")
    assert ON_GPU or "interpreter is never timed" in entries["triton"]["reason"]


def test_a_contender_that_crashed_before_is_not_run_again():
    running, ran = [], []

    def attempt(which, name):
        running[:] = which, name
        return "it crashed" if running == [PASSES[1], "auto"] else None

    def watched(name, problem):
        layer = CONTENDERS[name](problem).layer
        return Contender(lambda x: (ran.append((name, *running)), layer(x))[1])

    builders = {name: functools.partial(watched, name) for name in ("auto", "eager")}
    result = race(Problem(PLAIN, DEVICE, torch.float32), builders, 2, print, attempt)
    assert result["passes"][PASSES[1]]["auto"] == {"status": "failed", "reason": "it crashed"}
    assert attention.has_fault(result)
    # Whatever runs was the last to be announced, in the timed rounds too.
    assert set(ran) == {("auto", PASSES[0], "auto"), *(("eager", p, "eager") for p in PASSES)}


def test_a_fault_that_ruins_the_device_is_not_blamed_on_the_next_contender(monkeypatch):
    def ruined(device):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(measure, "wait_for", ruined)
    with pytest.raises(RuntimeError, match="illegal"):
        passes(PLAIN, named("auto", "eager"))


def test_rounds_are_interleaved():
    order = []
    steps = {name: functools.partial(order.append, name) for name in "abc"}
    assert len(list(measure.interleaved(steps, DEVICE, 2))) == 2
    assert "".join(order) == "abc" + "abc" + "bca"


def test_peak_bytes_follow_allocations_and_releases():
    def step():
        kept = torch.empty(1 << 18, device=DEVICE)
        for _ in range(3):
            torch.empty(1 << 19, device=DEVICE)
        return kept

    assert measure.peak_bytes(step, DEVICE) == 3 << 20


@pytest.mark.more
def test_the_commands_save_and_plot(tmp_path, monkeypatch, capsys):
    for name in CPU_TARGET:
        monkeypatch.setitem(CPU_TARGET, name, replace(RAGGED, name=name))
    out = tmp_path / "run.json"
    command = ["attention", "--workloads", "cpu-target", "--device", "cpu", "--repeats", "1"]
    command += ["--out", str(out), "--contenders", "auto", "fused", "eager", "floor"]
    assert main(command) == 0
    assert "geometric mean of auto over eager" in capsys.readouterr().out
    saved = json.loads(out.read_text())
    assert saved["versions"]["torch"] == torch.__version__ and saved["hardware"]["threads"] == 1
    assert [result["workload"]["name"] for result in saved["results"]] == list(CPU_TARGET)

    monkeypatch.setitem(attention.CONTENDERS, "eager", functools.partial(altered, rope=None))
    assert main(command) == 1
    assert main(["plot", str(tmp_path / "missing.json")]) == 1
    pytest.importorskip("matplotlib", reason="only `plot` needs it")
    assert main(["plot", str(out)]) == 0
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def made_up(device, times):
    results = []
    for name, row in times.items():
        entries = {contender: {"seconds": seconds} for contender, seconds in row.items()}
        entries["mha"] = {"seconds": 1e-3, "differs": "no RoPE"}
        dtype = "float32" if device == "cpu" else "bfloat16"
        both = dict.fromkeys(PASSES, entries)
        results.append({"workload": {"name": name}, "dtype": dtype, "passes": both})
    hardware = {"device": device, "name": "a device", "threads": 1}
    rows = targets.evaluate({"hardware": hardware, "size": "full", "results": results})
    return [(row["ratio"] and round(row["ratio"], 3), row["met"]) for row in rows]


def test_targets():
    short = {"temporal-16": {"auto": 1, "eager": 3.5, "compiled": 1.2}}
    assert made_up("cuda", short) == [(3.5, True), (1.2, False)] * 2
    dense = {"wan-dense": {"auto": 1, "torch": 0.5, "eager": 2, "flex": 0.96, "diffusers": 1.05}}
    assert made_up("cuda", dense) == [(0.96, True), (1.05, False), (None, None)] * 2
    cpu = {name: {"auto": 1, "eager": t} for name, t in zip(CPU_TARGET, (1, 1, 8), strict=True)}
    assert made_up("cpu", cpu) == [(2, True)] * 2
    assert made_up("cpu", {"cpu-short": cpu["cpu-short"]}) == [(None, None)] * 2


def test_every_workload_has_both_sizes_and_every_target_a_workload():
    assert all(CPU_SIZE[name].tokens < full.tokens for name, full in FULL_SIZE.items())
    assert {*targets.SHORT_GROUPS, *targets.LONG_DENSE} <= {*FULL_SIZE} and "auto" in OURS
