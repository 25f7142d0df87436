"""One workload: check every contender, then time those that are right, interleaved."""

import functools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict

from bench import measure
from bench.contenders import Builder, Contender, Unavailable
from bench.problem import PASSES, TOLERANCE, Problem
from bench.record import Json


def race(
    problem: Problem,
    builders: Mapping[str, Builder],
    repeats: int,
    say: Callable[[str], None],
    attempt: Callable[[str, str], str | None] = lambda which, name: None,
) -> Json:
    """`result["passes"][pass][contender]` has a `status`: ok, unavailable, failed or wrong.

    With ok come `seconds` (the median of `samples`) and `peak_bytes`; with the others, a `reason`.
    `attempt` is told the pass and the contender before they run, and may return why they must not.
    """
    say("reference")
    problem.expected  # noqa: B018 (computed out here, so that no contender is blamed for it)
    passes: dict[str, dict[str, Json]] = {which: {} for which in PASSES}
    steps: dict[str, dict[str, measure.Step]] = {which: {} for which in PASSES}
    for name, builder in builders.items():
        say(f"checking {name}")
        contender = None
        for which in PASSES:
            if fault := attempt(which, name):
                passes[which][name] = {"status": "failed", "reason": fault}
                continue
            try:
                contender = contender or builder(problem)
                entry = _checked(problem, contender, which)
                if entry["status"] == "ok":
                    step = functools.partial(problem.run, contender.layer, which, contender.pieces)
                    entry["peak_bytes"] = measure.peak_bytes(step, problem.device)
                    steps[which][name] = step
            except Unavailable as error:
                entry = {"status": "unavailable", "reason": str(error)}
            except Exception as error:  # out of memory, or a shape or pass that it lacks
                measure.wait_for(problem.device)  # after an illegal access, all others would fail
                reason = " ".join(f"{type(error).__name__}: {error}".split())
                entry = {"status": "failed", "reason": reason[:2000]}
            passes[which][name] = entry

    for which in PASSES:
        rounds = []
        before = functools.partial(attempt, which)
        for times in measure.interleaved(steps[which], problem.device, repeats, before):
            rounds.append(times)
            say(f"timing {which}, round {len(rounds)} of {repeats}")
        for name in steps[which]:
            samples = [times[name] for times in rounds]
            passes[which][name] |= {"seconds": statistics.median(samples), "samples": samples}
    dtype = str(problem.dtype).removeprefix("torch.")
    return {"workload": asdict(problem.workload), "dtype": dtype, "passes": passes}


def _checked(problem: Problem, contender: Contender, which: str) -> Json:
    if contender.no_backward and which != "forward":
        raise Unavailable(contender.no_backward)
    results = problem.run(contender.layer, which, contender.pieces)
    measure.wait_for(problem.device)
    if contender.differs:
        return {"status": "ok", "differs": contender.differs}
    (error, where), limit = problem.worst_error(results), TOLERANCE[problem.dtype]
    if error > limit:
        return {"status": "wrong", "reason": f"{where} is off by {error:.2g}, over {limit:.2g}"}
    return {"status": "ok", "error": error}
