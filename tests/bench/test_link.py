"""The emulated link. Every program that could shape traffic outside it is replaced by a mock."""

import functools
import subprocess
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench import link, loopback, measure
from bench.loopback import LinkError, Loopback
from tests.support.link import needs_namespace

PAYLOAD, RATE = 2 << 20, 20e6


def trade(end):
    measure.SAMPLE_SECONDS = 1e-9
    send = torch.zeros(PAYLOAD, dtype=torch.uint8)
    step = functools.partial(dist.all_to_all_single, torch.empty_like(send), send)
    samples = end.in_turn({"free": (step, None), "slow": (step, RATE)}, 2)
    queue = loopback._call("tc", "qdisc", "show", "dev", "lo")
    assert end.bytes_sent(lambda: None) == 0
    return loopback.namespace(), end.bytes_sent(step), samples, queue


@pytest.mark.more
@needs_namespace
def test_ranks_are_counted_and_slowed_in_a_namespace_of_their_own():
    first, second = link.run(trade, 2, emulate=True)
    namespace, sent, samples, queue = first
    assert first == second
    assert namespace != loopback.namespace()
    assert PAYLOAD < sent < 1.05 * PAYLOAD  # each rank keeps half
    assert len(samples["free"]) == 2
    assert min(samples["slow"]) > 0.9 * PAYLOAD / RATE  # a busy machine only adds to it
    assert "tbf" not in queue


@pytest.fixture
def programs(monkeypatch):
    """Stands in for `unshare`, `ip` and `tc`."""
    run = mock.Mock(return_value=subprocess.CompletedProcess([], 0, "", ""))
    monkeypatch.setattr(loopback.subprocess, "run", run)
    monkeypatch.setattr(loopback.shutil, "which", lambda name, **_: name)
    monkeypatch.setattr(loopback, "namespace", lambda: "net:[1]")
    return run


def test_no_other_namespace_is_shaped(programs):
    with pytest.raises(LinkError, match="not a new network namespace"):
        Loopback.claim(outer="net:[1]")
    for rate in (RATE, None):
        with pytest.raises(LinkError, match="refusing to shape"):
            Loopback("net:[2]").set_rate(rate)
    programs.assert_not_called()

    programs.return_value.stdout = "1: lo: <LOOPBACK,UP,LOWER_UP>"  # somebody is using it
    with pytest.raises(LinkError, match="not a new network namespace"):
        Loopback.claim(outer="net:[2]")
    assert [call.args[0] for call in programs.mock_calls] == [["ip", "-o", "link", "show", "up"]]


@pytest.mark.parametrize("missing", ["unshare", "ip", "tc"])
def test_a_missing_program_is_named(programs, monkeypatch, missing):
    monkeypatch.setattr(loopback.shutil, "which", lambda n, **_: None if n == missing else n)
    with pytest.raises(LinkError, match=f"`{missing}`: install"):
        link.run(trade, 2, emulate=True)


def test_a_refused_namespace_is_reported(programs, monkeypatch):
    monkeypatch.setattr(loopback.os, "geteuid", lambda: 1000)
    programs.return_value = subprocess.CompletedProcess([], 1, "", "Operation not permitted")
    with pytest.raises(LinkError, match="`unshare -rn true` failed: Operation not permitted"):
        link.run(trade, 2, emulate=True)
