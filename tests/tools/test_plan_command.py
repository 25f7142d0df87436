"""`seqfuse plan` with a model, several nodes, memory and JSON. No rank is started."""

import json
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from seqfuse.__main__ import main
from seqfuse.comm.links import LINKS, Link, link_text, parse_link
from seqfuse.comm.plans.halo import HaloPlan
from seqfuse.tools import models

DOCS = Path(__file__).parents[2] / "docs"
TWO_NODES = "--ranks 16 --ranks-per-node 8"
SMALL = "--model wan2.2-14b --video 9x256x256"  # 3 x 16 x 16 tokens


@pytest.fixture
def text(capsys, monkeypatch):
    monkeypatch.delenv("SEQFUSE_LINK", raising=False)

    def run(arguments):
        assert main(["plan", *shlex.split(arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def plan(text):
    return lambda arguments: json.loads(text(arguments + " --json"))


def rows(found):
    return {row["strategy"]: row for row in found["strategies"]}


@pytest.mark.parametrize(
    ("name", "size", "grid"),
    [
        ("wan2.1-1.3b", (81, 480, 832), (21, 30, 52)),
        ("Wan2.2-A14B", (1, 720, 1280), (1, 45, 80)),
        ("wan2.2-5b", (121, 704, 1280), (31, 22, 40)),
        ("hunyuan-video", (129, 720, 1280), (33, 45, 80)),
        ("cogvideox1.5-5b", (81, 768, 1360), (11, 48, 85)),  # 21 latent frames, padded
        ("ltx-video", (161, 512, 704), (21, 16, 22)),
        ("mochi", (163, 480, 848), (28, 30, 53)),
        ("flux", (1024, 768), (64, 48)),
    ],
)
def test_a_size_becomes_a_grid(name, size, grid):
    assert models.named(name).grid(size) == grid


def test_the_manual_lists_every_model_as_it_is():
    page = (DOCS / "planning.md").read_text()
    for model in models.MODELS.values():
        (line,) = re.findall(rf"^\| `{re.escape(model.name)}`.*", page, re.MULTILINE)
        _, heads, layers, wide, billions, text, _, size = line.strip("| ").split(" | ")
        assert heads == f"{model.heads} of {model.head_dim}"
        assert [layers, wide, text] == [
            f"{n:,}" for n in (model.layers, model.feed_forward, model.text)
        ]
        assert billions.endswith(f"{model.parameters / 1e9:.1f}")
        assert size == "x".join(map(str, model.default_size))
        assert min(model.grid(model.default_size)) > 1


@pytest.mark.parametrize("page", ["parallel.md", "planning.md"])
def test_the_manual_shows_what_is_printed(page, text):
    example = r"```sh\n[^\n]*seqfuse plan ([^\n]*)\n```\n\n```text\n(.*?)```"
    ((arguments, shown),) = re.findall(example, (DOCS / page).read_text(), re.DOTALL)
    assert shown in text(arguments)


def test_a_model_is_its_layer_on_flat_tokens(plan):
    model, layer = plan(f"{SMALL} --ranks 7"), plan("--grid 768 --dim 5120 --heads 40 --ranks 7")
    assert model["shard_sizes"] == [110] * 6 + [108]
    for name, row in rows(model).items():
        assert row | {"memory": None} == rows(layer)[name] | {"memory": None}


def test_text_is_held_by_every_rank_and_only_its_result_travels(plan):
    flux = "--model flux --image 256x512 --ranks 4"
    bare, joint = plan(flux + " --text-tokens 0"), plan(flux)
    assert joint["layer"]["grid"] == [16, 32]
    assert joint["shard_sizes"] == bare["shard_sizes"] == [128] * 4
    more = rows(joint)["heads"]["sent_most"] - rows(bare)["heads"]["sent_most"]
    assert more == 512 * 3072 * 2 * 3 // 4


def test_the_rows_follow_the_features_of_the_plans(plan):
    pattern = "--model hunyuanvideo --video 17x128x128 --ranks 2 --pattern 'Neighborhood((3,3,3))'"
    assert list(rows(plan(pattern))) == ["heads", "halo"]
    with mock.patch.object(HaloPlan, "features", HaloPlan.features - {"global tokens"}):
        found = plan(pattern)
        assert list(rows(found)) == found["auto"]["considers"] == ["heads"]
        assert list(rows(plan(pattern + " --text-tokens 0"))) == ["heads", "halo"]


def test_each_pair_of_ranks_is_priced_at_its_own_link(plan):
    """Without overlap, and with free compute, the time is that of the bytes and the latencies."""
    found = plan(
        f"--grid 1600 --dim 64 --heads 16 {TWO_NODES} --chunks 1 "
        "--link bandwidth=2,latency=3,tflops=1e20 --inter-node-link bandwidth=0.5,latency=7"
    )
    to_each = 4 * 100 * 4 * 2  # q, k, v and the output of 100 tokens and one head
    heads, hybrid = rows(found)["heads"], rows(found)["heads8xring2"]
    assert heads["sent_off_node_most"] == 8 * to_each
    assert heads["seconds"] == pytest.approx(to_each * (7 / 2e9 + 8 / 0.5e9) + 2 * 7e-6)
    keys = 2 * 800 * 2 * 4 * 2  # only k and v of a node's tokens, for two heads, leave it
    assert hybrid["sent_off_node_most"] == keys
    within = 7 * 2 * to_each / 2e9 + (2 + 2 * 2) * 3e-6  # two exchanges, two steps' launches
    assert hybrid["seconds"] == pytest.approx(within + keys / 0.5e9 + 7e-6)


def test_nodes_with_equal_links_are_one_node(plan):
    one = plan(f"{SMALL} --ranks 12 --link pcie")
    three = plan(f"{SMALL} --ranks 12 --link pcie --ranks-per-node 5 --inter-node-link pcie")
    for name, row in rows(one).items():
        assert rows(three)[name]["seconds"] == pytest.approx(row["seconds"], rel=1e-12)
    assert plan(f"{SMALL} --ranks 12 --link pcie --ranks-per-node 16") == one


def test_auto_is_what_a_run_picks_although_a_hybrid_is_faster(plan, text):
    layer = "--model hunyuanvideo-1.5 --video 33x480x848 --text-tokens 0"
    arguments = f"{layer} {TWO_NODES} --inter-node-link bandwidth=5"
    found = plan(arguments)
    assert found["SEQFUSE_LINK"] == "infiniband,bandwidth=5"
    assert found["auto"] == plan(f"{layer} --ranks 16 --link {found['SEQFUSE_LINK']}")["auto"]
    assert (found["auto"]["strategy"], found["fastest"]["strategy"]) == ("heads", "heads8xring2")
    assert text(arguments).endswith("SequenceParallel(strategy='heads8xring2')\n")
    assert text(arguments + " --chunks 2").endswith("(strategy='heads8xring2', chunks=2)\n")


def test_a_run_that_is_not_told_its_link_may_pick_otherwise(plan, text):
    layer = "--model wan2.1-1.3b --ranks 8"
    slow, usual = plan(layer + " --link bandwidth=3"), plan(layer)["auto"]["strategy"]
    assert slow["auto"]["strategy"] != slow["auto"]["without_link"] == usual
    assert f"Without SEQFUSE_LINK, it picks {usual} on" in text(layer + " --link bandwidth=3")


def test_the_variable_is_the_link_between_nodes_if_there_are_several(plan, monkeypatch):
    monkeypatch.setenv("SEQFUSE_LINK", "pcie,tflops=400")
    assert Link(**plan(SMALL)["link"]) == Link(25, 40, 400)
    found = plan(f"{SMALL} {TWO_NODES}")
    assert Link(**found["link"]) == Link(300, 28, 400)
    assert Link(**found["inter_node_link"]) == Link(25, 40, 400)


@pytest.mark.parametrize("link", [*LINKS.values(), Link(12.5, 40, 1e20), Link(1 / 3, 2, 3)])
def test_a_link_can_be_spelled(link):
    assert parse_link(link_text(link), "cpu") == parse_link(link_text(link), "nvlink") == link


def test_the_totals_add_up(plan):
    found = plan(f"{SMALL} --batch 3 --dtype float32")
    held, weights = rows(found)["heads"]["memory"], 2 * 14_288_491_584 * 4
    hidden = 3 * 96 * 13_824 * 4
    assert (found["model"]["weights"], found["model"]["feed_forward_hidden"]) == (weights, hidden)
    assert held["inference"] == weights + held["saved"] + held["buffers"]
    assert held["training"] == weights + 40 * (held["saved"] + hidden) + held["buffers"]
    assert rows(plan(f"{SMALL} --ranks 1"))["heads"]["memory"]["inference"] == (
        weights // 2 + 768 * 13_824 * 2
    )


def keys_of(value):
    if isinstance(value, list):
        return set().union(*map(keys_of, value))
    return set(value).union(*map(keys_of, value.values())) if isinstance(value, dict) else set()


def test_json_has_the_documented_keys(plan):
    table = (DOCS / "planning.md").read_text().partition("## JSON")[2]
    documented = set(re.findall(r"`(\w+)`", "\n".join(re.findall(r"^\|.*", table, re.MULTILINE))))
    found, bare = plan(f"{SMALL} {TWO_NODES}"), plan("--grid 64 --key-heads 4")
    assert keys_of(found) == documented
    assert (found["format"], found["modelled"]) == (1, True)
    assert bare.keys() == found.keys()
    assert bare["model"] is bare["inter_node_link"] is None


def test_memory_is_added_only_on_request(text):
    short, full = text("--grid 64 --rank 4"), text("--grid 64 --ranks 4 --memory")
    assert "Memory" not in short
    assert full.startswith(short.rpartition("auto picks")[0] + "Memory per rank, modelled")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model sora", "one of wan2.1-1.3b, .*qwen-image; got 'sora'"),
        ("--video 81x720x1280", "--video needs a --model"),
        ("--text-tokens 0", "--text-tokens needs a --model"),
        ("--model wan2.2-14b --video 80x720x1280", "frames .* of 4, plus 1, such as 77 or 81"),
        ("--model wan2.2-5b --video 81x720x1280", "height .* of 32, such as 704 or 736"),
        ("--model wan2.2-14b --video 0x720x1280", "frames .* such as 1; got 0"),
        ("--model wan2.2-14b --video 1x16x0", "width .* such as 16; got 0"),
        ("--model wan2.2-14b --video 4097x16x16", "positions for 1024 tokens"),
        ("--model wan2.2-14b --video 720x1280", "frames x height x width"),
        ("--model wan2.2-14b --video 720p", "frames x height x width"),
        ("--model wan2.2-14b --text-tokens 5", "cross-attention"),
        ("--model flux --video 81x720x1280", "use --image 720x1280"),
        ("--model flux --video 1x16x16 --image 16x16", "not both"),
        ("--model flux --image 160000x160000", "--image.* 20,000,000 tokens"),
        (f"--model flux --text-tokens {2**70}", "--text-tokens.* 20,000,000 tokens"),
        ("--model flux --text-tokens -1", "at least 0"),
        ("--model flux --heads 16", "--heads cannot be used with --model"),
        ("--model flux --grid 12,45,80", "--grid cannot"),
        ("--model flux --dim 64", "--dim cannot"),
        ("--model flux --axis 1", "--axis cannot"),
        ("--model flux --key-heads 4", "--key-heads cannot"),
        ("--model flux --ranks 2000", "--ranks may be up to 1024"),
        ("--model flux --ranks 2 --shard-sizes 4096,512", "add up to 4096"),
        ("--model flux --pattern 'Neighborhood((3,7,7))'", "each of the 2 grid axes"),
        ("--model flux --window 8,8 --causal", "--causal cannot"),
        ("--ranks-per-node 0", "--ranks-per-node must be at least 1"),
        ("--inter-node-link pcie", "needs --ranks-per-node"),
        ("--ranks-per-node 8 --inter-node-link wifi", "--inter-node-link: a link is one of"),
        ("--ranks-per-node 4 --inter-node-link tflops=3", "takes no tflops"),
        ("--link bandwidth=1e-200,latency=1e-200 --json", "--link: figures must be from"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *shlex.split(arguments)])
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(f"seqfuse: error: .*{message}.*\n", err)
