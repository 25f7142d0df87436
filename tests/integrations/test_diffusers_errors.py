"""What `parallelize` and a parallel model refuse."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import seqfuse
from seqfuse.integrations.diffusers import Processor, parallelize, register
from tests.integrations.models import assert_refused, build
from tests.support.ranks import on_ranks


def _refusals():
    import diffusers

    assert_refused(torch.nn.Linear(2, 2), TypeError, r"a Linear; seqfuse\.parallelize_attention")
    with torch.device("meta"):
        sana = diffusers.SanaTransformer2DModel(num_layers=1)
    assert_refused(sana, TypeError, "a SanaTransformer2DModel; .*parallelize_attention.*WanVACE")
    with pytest.raises(TypeError, match="a pipeline's transformer, got dict"):
        parallelize({})
    with pytest.raises(TypeError, match="must be an Adapter, got type"):
        register(torch.nn.Linear)

    model = build("wan")[0]
    assert_refused(model, ValueError, "leave parallel.dim", seqfuse.SequenceParallel(dim=2))
    assert_refused(model, TypeError, "parallel must be a seqfuse.Seq", dist.group.WORLD)
    hybrid = seqfuse.SequenceParallel(strategy="heads2xring2")
    assert_refused(model, ValueError, "needs 4 ranks", hybrid)
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        assert_refused(model, ValueError, "init_process_group")

    own = copy.deepcopy(model)
    own.__class__ = type("Mine", (type(model),), {"forward": lambda self: None})
    assert_refused(own, TypeError, "Mine, which has its own forward")

    wrapped = copy.deepcopy(model)
    wrapped.forward = lambda *args, inner=wrapped.forward, **kwargs: inner(*args, **kwargs)
    assert_refused(wrapped, TypeError, "forward replaced: call parallelize before")

    model.blocks[-1].attn1.set_processor(object())
    assert_refused(model, TypeError, "blocks.1.attn1 has the attention processor object")


def test_a_refused_model_is_untouched():
    on_ranks(3, _refusals)


def _with_diffusers_own_parallelism():
    from diffusers import ContextParallelConfig

    model, inputs = build("wan")
    later = parallelize(copy.deepcopy(model))
    for each in (model, later):
        with mock.patch("torch.accelerator.device_count", return_value=1):  # it divides by this
            each.enable_parallelism(config=ContextParallelConfig(ulysses_degree=3))
    assert_refused(model, TypeError, "enable_parallelism")
    with pytest.raises(TypeError, match="enable_parallelism"):
        later(**inputs | {"hidden_states": inputs["hidden_states"][..., :6]})


def test_diffusers_own_parallelism_is_refused_before_and_after():
    on_ranks(3, _with_diffusers_own_parallelism)


class ByHand:
    def __call__(self, attn, x, *others):
        return (x @ x.mT).softmax(-1) @ x


class Twice:
    def __call__(self, attn, x, *others):
        return sum(F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0] for _ in range(2))


class ToOtherKeys:
    def __call__(self, attn, x, *others):
        return F.scaled_dot_product_attention(x[:, None], *[x[:, None, :2]] * 2)[:, 0]


class MaskingItsShard:
    def __call__(self, attn, x, *others):
        mask = torch.eye(x.shape[1], device=x.device) == 0
        return F.scaled_dot_product_attention(*[x[:, None]] * 3, mask)[:, 0]


def _unreachable_layers():
    model, inputs = build("wan")
    parallelize(model)
    for kind, cause in [
        (ByHand, "without calling scaled_dot_product_attention"),
        (Twice, "more than once"),
        (ToOtherKeys, "other keys"),
        (MaskingItsShard, "pairs of this rank's tokens"),
    ]:
        model.blocks[1].attn1.set_processor(kind())
        with pytest.raises(TypeError, match=f"blocks.1.attn1 .* {kind.__name__}, which.*{cause}"):
            model(**inputs)
    model.blocks[0].attn1.register_forward_pre_hook(lambda _, args: args[:3])
    with pytest.raises(TypeError, match=r"blocks\.0\.attn1 was not told which tokens"):
        model(**inputs)

    model, inputs = build("flux2")
    with pytest.raises(TypeError, match="with kv_cache_mode"):
        parallelize(model)(**inputs, kv_cache_mode="extract")


def test_a_layer_that_would_attend_within_its_shard_raises():
    on_ranks(3, _unreachable_layers)


def _bad_arguments():
    model, inputs = build("wan")
    parallelize(model)
    with pytest.raises(ValueError, match="timestep must have 1 entry along dim 1, or 20"):
        model(**inputs | {"timestep": inputs["timestep"][:, None].expand(2, 7)})
    video = inputs["hidden_states"]
    for args, kwargs in [((video,), inputs), ((), inputs | {"mask": None}), ((video,), {})]:
        with pytest.raises(TypeError, match=r"WanTransformer3DModel\.forward takes"):
            model(*args, **kwargs)

    model, inputs = build("allegro", (1, 1, 5))
    with pytest.raises(ValueError, match=r"two tokens on each rank.*\(2, 2, 1\)"):
        parallelize(model)(**inputs)

    from diffusers.models.attention_processor import Attention

    for name, value in (("residual_connection", True), ("rescale_output_factor", 2.0)):
        with pytest.raises(TypeError, match=name):
            Attention(8, processor=Processor(), **{name: value})(torch.ones(1, 2, 8))


def test_bad_arguments():
    on_ranks(3, _bad_arguments)
