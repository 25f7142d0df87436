"""However a network is called, and however its tokens are shared out, it gives the formula."""

import pytest
import torch
import torch.distributed as dist
from torch._functorch import config

from seqfuse.tensor_parallel.sharded_parameters import sharding_of
from seqfuse.tools.accuracy import worst_error
from tests.differential.programs import RUNNERS, Network, casting, draw, runnable
from tests.support.compare import cotangent
from tests.support.ranks import on_ranks


def results(network, function, x, text, sizes, own=lambda whole: whole):
    """The output and every gradient. `own` is this rank's part of a tensor like `x`."""
    program = network.program
    inputs = {"x": own(x), "text": text}
    inputs = {n: t.clone().requires_grad_(program.learned_inputs) for n, t in inputs.items()}
    network.zero_grad()
    torch.manual_seed(program.seed)
    with casting(program):
        output = function(*inputs.values(), sizes)
    if output.requires_grad:
        output.backward(own(cotangent(x)).to(output.dtype))
    leaves = inputs | dict(network.named_parameters())
    found = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {"output": output.detach()} | found


def on_one_rank(program):
    """For each call, this rank's results. Those of a sharded weight are joined."""
    network, function, found = Network(program).shard(), None, []
    for sizes in program.calls:

        def own(whole, sizes=sizes):
            if program.whole or program.parallel is None:
                return whole
            return whole.split(sizes, program.dim)[dist.get_rank()]

        x, text = program.inputs(sizes)
        if function is None:
            function = runnable(network, (own(x).clone(), text, sizes))
        with config.patch(activation_memory_budget=program.budget):
            got = results(network, function, x, text, sizes, own)
        for name, parameter in network.named_parameters():
            if name in got and (sharding := sharding_of(parameter)):
                got[name] = sharding.join(got[name])
        found.append({name: value.cpu() for name, value in got.items()})
    return found


def as_on_one_device(program, by_rank):
    """What the documented rules make of the ranks' results: one version for each rank."""
    summed = {}
    for name in by_rank[0].keys() - {"output", "x"}:
        values = [found[name].double() for found in by_rank]
        complete = ".column." in name or ".row." in name
        totals = values if complete else [sum(values)] * program.ranks
        summed[name] = [total / (program.ranks if program.whole else 1) for total in totals]
    for name in by_rank[0].keys() & {"output", "x"}:
        values = [found[name] for found in by_rank]
        summed[name] = values if program.whole else [torch.cat(values, program.dim)] * len(values)
    return [{name: v[rank] for name, v in summed.items()} for rank in range(program.ranks)]


def check(runner, ranks, seed):
    program = draw(runner, ranks, seed)
    print(program)  # pytest shows it if the test fails
    ours = on_ranks(ranks, on_one_rank, program) if ranks > 1 else [on_one_rank(program)]
    network, wide = Network(program), Network(program).double()
    for sizes, by_rank in zip(program.calls, zip(*ours, strict=True), strict=True):
        inputs = program.inputs(sizes)
        plain = results(network, network.formula, *inputs, sizes)
        truth = results(wide, wide.formula, *(t.double() for t in inputs), sizes)
        for found in by_rank:
            assert {n: t.dtype for n, t in found.items()} == {n: t.dtype for n, t in plain.items()}
        for got in as_on_one_device(program, by_rank):
            assert_accurate_together(got, plain, truth, program.autocast or program.dtype)


def assert_accurate_together(got, plain, truth, dtype):
    scales = {name: max(1.0, value.abs().max().item()) for name, value in truth.items()}

    def joined(found):
        assert all(found[name].shape == truth[name].shape for name in truth)
        return {"all": torch.cat([found[n].double().flatten() / scales[n] for n in truth])}

    error = worst_error(joined(got), joined(plain), joined(truth), dtype)
    worst = max(truth, key=lambda name: (got[name] - truth[name]).abs().max() / scales[name])
    assert error.share <= 1, f"{worst}: error {error.ours:.3g}, and plain is {error.plain:.3g}"


QUICK = {"eager": 8, "export": 2, "graphs": 3, "dynamic graphs": 1}  # seeds on two ranks


@pytest.mark.more(except_for=5)
@pytest.mark.parametrize(
    ("runner", "seed"), [(runner, seed) for runner, count in QUICK.items() for seed in range(count)]
)
def test_on_two_ranks(runner, seed):
    check(runner, 2, seed)


@pytest.mark.slow(except_for=1)
@pytest.mark.more
@pytest.mark.parametrize("runner", ["inductor", "dynamic inductor"])
def test_under_inductor(runner):
    check(runner, 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 108))
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("runner", RUNNERS)
def test_at_length(runner, ranks, seed):
    check(runner, ranks, seed)
