"""What each release stored still opens whole, and gives the numbers that it gave then."""

import importlib
import io
import json
from dataclasses import asdict

import pytest
import torch
import torch.distributed as dist

import seqfuse
from bench.tune import tuning_from
from seqfuse.compat import opensora
from seqfuse.integrations import diffusers as integration
from seqfuse.kernels.runtime import launch, tuning_file
from tests.stored import samples
from tests.support import ON_GPU
from tests.support.ranks import on_ranks

RELEASES = sorted(path.parent for path in samples.FOLDER.glob("*/one-device.pt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def load(source):
    return torch.load(source, weights_only=False)


def check_modules(path, fresh):
    """Returns the names of the classes that were unpickled."""
    classes = set()
    for name, entry in load(path).items():
        unpickled, rebuilt = load(io.BytesIO(entry["pickled"])), fresh[name][0]
        rebuilt.load_state_dict(entry["state"])
        for module in (unpickled, rebuilt):
            got = samples.results(module, *entry["call"])
            torch.testing.assert_close(got, entry["results"], rtol=1e-4, atol=1e-4, msg=name)
            assert repr(module) == repr(rebuilt)
        classes.add(type(unpickled).__name__)
    return classes


def check_rank(release):
    try:
        return check_modules(release / f"rank-{dist.get_rank()}.pt", samples.on_two_ranks())
    finally:
        opensora.set_sequence_parallel_group(None)


@each_release
def test_pickled_modules_and_state_dicts(release):
    classes = check_modules(release / "one-device.pt", samples.on_one_device())
    classes |= on_ranks(samples.RANKS, check_rank, release)[0]
    if release.name == "0f1cd26":
        assert len(classes) == 18


def check_first_use(release, family, use):
    entry = load(release / f"rank-{dist.get_rank()}.pt")[family]
    model = load(io.BytesIO(entry["pickled"]))
    torch.compiler.reset()
    if use == "compiled":
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        model = getattr(integration, use)(model, *([None] if use == "set_pattern" else []))
    for _ in range(2):
        got = samples.results(model, *entry["call"])
        torch.testing.assert_close(got, entry["results"], rtol=1e-4, atol=1e-4)


@each_release
@pytest.mark.parametrize("family", ["wan", "cogvideox", "latte"])
@pytest.mark.parametrize("use", ["parallelize", "convert", "set_pattern", "restore"])
def test_a_pickled_model_before_its_first_call(release, family, use):
    on_ranks(samples.RANKS, check_first_use, release, family, use)


@each_release
@pytest.mark.more
@pytest.mark.parametrize("family", ["wan", "cogvideox", "latte"])
def test_a_pickled_model_compiled_before_its_first_call(release, family):
    on_ranks(samples.RANKS, check_first_use, release, family, "compiled")


def public_modules():
    for package in ("nn", "compat.opensora", "compat.colossalai", "compat.distrifuser"):
        module = importlib.import_module(f"seqfuse.{package}")
        values = (getattr(module, name) for name in module.__all__)
        yield from (v for v in values if isinstance(v, type) and issubclass(v, torch.nn.Module))


def sampled_classes():
    try:
        fresh = [*samples.on_one_device().values(), *samples.on_two_ranks().values()]
    finally:
        opensora.set_sequence_parallel_group(None)
    return {type(module) for module, *_ in fresh}


def test_every_public_module_has_a_sample():
    missing = set(public_modules()) - on_ranks(samples.RANKS, sampled_classes)[0]
    assert missing == {opensora.RotaryEmbedding}  # it is stored inside `opensora.Attention`


@each_release
def test_exported_program(release):
    program = torch.export.load(release / "program.pt2")
    arguments, expected = load(release / "program-call.pt")
    targets = {str(node.target) for node in program.graph.nodes}
    assert {"seqfuse.attention.default", "seqfuse.attention_block.default"} <= targets
    got = samples.results(program.module(), arguments, {})
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@each_release
def test_tuning_file_opens_whole(release):
    stored = json.loads((release / "tuning.json").read_text())["devices"]["cpu"]
    tuned = tuning_file.read(release / "tuning.json")["cpu"]
    tiles = [{"for": asdict(problem), "use": asdict(t)} for problem, t in tuned.tiles.items()]
    backends = [{"for": asdict(layer), "use": name} for layer, name in tuned.backends.items()]
    assert (tiles, backends) == (stored["tiles"], stored["backends"])


@each_release
@pytest.mark.skipif(ON_GPU, reason="the file holds the tiles of the device named cpu")
def test_tuned_tiles_still_run(release):
    used = {}

    class Noting(launch.Launcher):
        def tile(self, problem, device):
            used[problem] = super().tile(problem, device)
            return used[problem]

    with tuning_from(release / "tuning.json"), launch.using(Noting()):
        for backend in ("fused", "triton"):
            with seqfuse.use_backend(backend):
                samples.tuned_step()
    assert tuning_file.read(release / "tuning.json")["cpu"].tiles.items() <= used.items()
