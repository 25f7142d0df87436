"""`parallelize(..., inputs=)`: ranks whose inputs differ are refused, or given the first rank's."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.integrations import packing
from seqfuse.integrations.diffusers import parallelize
from tests.integrations.models import assert_as_on_one_device, build, moved, results
from tests.integrations.zoo import TEXT
from tests.support import DEVICE
from tests.support.ranks import on_ranks
from tests.support.traffic import traffic


def on_last_rank(changes):
    return changes if dist.get_rank() == dist.get_world_size() - 1 else {}


def nudged(tensor):
    """Every element moved to the next number of its dtype."""
    return tensor.nextafter(torch.full_like(tensor, 9999))


def with_two_tokens_swapped(text):
    return text[:, [1, 0, *range(2, text.shape[1])]]


def _refused_on_every_call():
    model, inputs = build("cogvideox: rotary, mask")
    parallelize(model).requires_grad_(False)
    video, text = inputs["hidden_states"], inputs["encoder_hidden_states"]
    (cos, sin), options = inputs["image_rotary_emb"], inputs["attention_kwargs"]
    one_element, with_nan = video.clone(), video.clone()
    one_element.view(-1)[77] += 1e-3
    with_nan.view(-1)[77] = torch.nan
    with pytest.raises(ValueError, match=r"disagree on hidden_states.*rank 2"):
        model(**inputs | on_last_rank({"hidden_states": nudged(video)}))  # only on the first call
    for _ in ("the first call", "a later one"):
        for name, value in [
            ("hidden_states", one_element),
            ("hidden_states", with_nan),
            ("hidden_states", video.flip(0)),
            ("hidden_states", video[:, :1]),
            ("hidden_states", video.double()),
            ("encoder_hidden_states", -text),
            ("encoder_hidden_states", with_two_tokens_swapped(text)),
            ("timestep", inputs["timestep"] + 1),
            ("image_rotary_emb", (cos, -sin)),
            ("image_rotary_emb", None),
            ("attention_kwargs", options | {"scale": 0.5}),
            ("attention_kwargs", {"attention_mask": options["attention_mask"].flip(0)}),
        ]:
            with pytest.raises(ValueError, match=f"disagree on {name}.*rank 2.*same input.*seed"):
                model(**inputs | on_last_rank({name: value}))
        with pytest.raises(TypeError, match=r"forward takes.*'steps'"):
            model(**inputs | on_last_rank({"steps": 4}))
        strided = video.transpose(0, 1).contiguous().transpose(0, 1)
        model(**inputs | on_last_rank({"hidden_states": strided}))


def test_every_call_compares_the_inputs():
    on_ranks(3, _refused_on_every_call)


def _rounding(dtype):
    model, inputs = build("latte: mask")
    model, inputs = parallelize(model.to(dtype)).requires_grad_(False), moved(inputs, dtype)
    video, text = inputs["hidden_states"], inputs["encoder_hidden_states"]
    text[:, 2:], text[0, 0, 0] = 0, 300  # padding and an outlier, as T5 gives
    expected = model(**inputs).sample
    other = {"hidden_states": nudged(video + 1 - 1), "encoder_hidden_states": nudged(text)}
    got = model(**inputs | on_last_rank(other)).sample
    assert (got - expected).norm() < 64 * torch.finfo(dtype).eps * expected.norm()

    mask = inputs["encoder_attention_mask"]
    for name, value in [
        ("encoder_hidden_states", with_two_tokens_swapped(text.clamp(max=2)).where(text < 9, text)),
        ("encoder_attention_mask", mask.roll(1, -1)),
    ]:
        with pytest.raises(ValueError, match=f"disagree on {name}.*more than rounding"):
            model(**inputs | on_last_rank({name: value}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_later_calls_may_differ_by_rounding(dtype):
    on_ranks(3, _rounding, dtype)


def _sent_by_each_mode():
    model, inputs = build("wan")
    sent = {}
    for mode in ("trust", "check"):
        with torch.no_grad(), traffic() as sent[mode]:
            parallelize(model, inputs=mode)(**inputs)
    assert sent["check"][1:] == sent["trust"] and sent["check"][0] <= 32
    with torch.no_grad():
        parallelize(model, inputs="trust")(
            **inputs | on_last_rank({"timestep": inputs["timestep"] + 1})
        )


def test_the_check_is_one_small_exchange_and_trust_makes_none():
    on_ranks(3, _sent_by_each_mode)


def _other_settings(mode):
    model, inputs = build("wan")
    last = dist.get_rank() == 2
    for changes in (
        {"parallel": seqfuse.SequenceParallel(strategy="ring")},
        {"parallel": seqfuse.SequenceParallel(chunks=1)},
        {"inputs": "broadcast" if mode == "check" else "check"},
    ):
        parallelize(model, **{"inputs": mode} | on_last_rank(changes))
        with pytest.raises(ValueError, match="disagree on their settings"):
            model(**inputs)
    parallelize(model, inputs=mode)
    cast = torch.autocast(DEVICE.type, torch.float16 if last else torch.bfloat16)
    with (
        cast,
        pytest.raises(ValueError, match=r"autocast=torch\.bfloat16.*autocast=torch\.float16"),
    ):
        model(**inputs)


@pytest.mark.parametrize("mode", ["check", "broadcast"])
def test_the_ranks_must_share_their_settings(mode):
    on_ranks(3, _other_settings, mode)


def differing(inputs):
    """Other values in every tensor, except on the first rank."""
    rank = dist.get_rank()
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.roll(rank, -1), inputs)


def _broadcast(name):
    stock, inputs = build(name, (2, 1, 2))
    model = parallelize(copy.deepcopy(stock), inputs="broadcast")
    own = differing(inputs)
    before = copy.deepcopy(own)
    assert_as_on_one_device(results(model, own, average=True), stock, inputs)
    torch.testing.assert_close(own, before, rtol=0, atol=0)

    for name, value in [("hidden_states", own["hidden_states"][:1]), ("return_dict", False)]:
        with pytest.raises(ValueError, match=f"disagree on {name}.*rank 2"):
            model(**own | on_last_rank({name: value}))


@pytest.mark.parametrize("name", ["wan: per token", "cogvideox: rotary, mask", "latte: mask"])
def test_broadcast_uses_the_first_ranks_tensors(name):
    on_ranks(3, _broadcast, name)


def _compiled_broadcast(name, backend):
    torch.compiler.reset()
    stock, inputs = build(name)
    del (stock.blocks if name == "wan" else stock.transformer_blocks)[1:]  # halves the compile time
    model = parallelize(copy.deepcopy(stock), inputs="broadcast")
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    got = results(model, differing(inputs), compiled, average=True)
    assert_as_on_one_device(got, stock, inputs)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("wan", "eager"),
        pytest.param("cogvideox: rotary, mask", "aot_eager", marks=pytest.mark.slow),
        pytest.param("wan", "inductor", marks=pytest.mark.slow),
    ],
)
def test_broadcast_compiled(name, backend):
    on_ranks(3, _compiled_broadcast, name, backend)


def wan_pipeline(**scheduling):
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    torch.manual_seed(0)
    pipe = WanPipeline(
        None,
        None,
        None,
        FlowMatchEulerDiscreteScheduler(**scheduling),
        transformer=build("wan")[0],
        transformer_2=build("wan")[0],
        boundary_ratio=0.5,
    )
    pipe.set_progress_bar_config(disable=True)
    text = torch.randn(1, TEXT, 8).to(DEVICE)
    options = {"prompt_embeds": text, "guidance_scale": 1, "num_inference_steps": 3}
    options |= {"num_frames": 5, "height": 32, "width": 48, "output_type": "latent"}

    def generate(**more):
        torch.manual_seed(dist.get_rank())
        return pipe(**options, **more)[0]

    return pipe, generate


def _drifting_pipelines():
    pipe, generate = wan_pipeline()
    expected = generate(generator=torch.Generator().manual_seed(5))
    assert parallelize(pipe) is pipe
    torch.testing.assert_close(generate(generator=torch.Generator().manual_seed(5)), expected)
    with pytest.raises(ValueError, match=r"disagree on hidden_states.*inputs='broadcast'"):
        generate()

    pipe, generate = wan_pipeline(stochastic_sampling=True)
    latents = torch.ones_like(expected).cumsum(-1).sin()
    expected = generate(latents=latents)
    parallelize(pipe)
    with pytest.raises(ValueError, match="disagree on hidden_states"):
        generate(latents=latents)
    parallelize(pipe, inputs="broadcast")
    assert hasattr(pipe.transformer_2, "_seqfuse")
    return ((generate(latents=latents) - expected).norm() / expected.norm()).item()


def test_a_pipeline_whose_ranks_draw_their_own_noise():
    assert on_ranks(3, _drifting_pipelines)[0] < 1e-5


def _refusals():
    pipe, _ = wan_pipeline()
    for mode in ("compare", None, True):
        with pytest.raises(ValueError, match=r"inputs must be one of \('check', 'broadcast', 'tr"):
            parallelize(pipe, inputs=mode)
    pipe.transformer_2.blocks[0].attn1.set_processor(object())
    with pytest.raises(TypeError, match="has the attention processor object"):
        parallelize(pipe)
    assert "forward" not in vars(pipe.transformer)


def test_a_refusal_changes_no_transformer_of_a_pipeline():
    on_ranks(3, _refusals)


def _while_recording():
    model, inputs = build("wan")
    parallelize(model)
    recording = mock.patch("seqfuse.integrations.inputs.capturing", return_value=True)
    with torch.no_grad(), traffic() as sent:
        model(**inputs)
        usual = len(sent)
        with recording:
            model(**inputs)
    assert len(sent) == 2 * usual - 1


def test_a_cuda_graph_is_recorded_without_the_check():
    on_ranks(3, _while_recording)


def test_the_fingerprint_tells_every_order_and_sign_apart():
    values = torch.arange(1.0, 6.0, dtype=torch.float64, device=DEVICE)
    variants = [values[list(order)] for order in itertools.permutations(range(5))]
    variants += [values * values.new_tensor(s) for s in itertools.product((2, -2), repeat=5)]
    prints = [packing.fingerprint(packing.pack([variant])) for variant in variants]
    assert len(set(prints)) == len(variants)
    with mock.patch.object(packing, "WORDS_AT_ONCE", 2):
        assert [packing.fingerprint(packing.pack([variant])) for variant in variants] == prints


def test_packing_keeps_every_dtype_and_shape():
    dtypes = torch.bool, torch.complex128, torch.bfloat16, torch.float8_e4m3fn, torch.int64
    tensors = [torch.randn(3, 5).to(DEVICE, dtype).T for dtype in dtypes]
    tensors += [torch.tensor(2.0, device=DEVICE), torch.ones(0, 3, device=DEVICE)]
    unpacked = packing.unpack(packing.pack(tensors), tensors)
    torch.testing.assert_close(unpacked, tensors, rtol=0, atol=0)
