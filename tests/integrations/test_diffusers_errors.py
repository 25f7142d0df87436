"""What `parallelize` and a parallel model refuse."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqfuse
from seqfuse.integrations.diffusers import Processor, parallelize, register
from tests.integrations.models import WAN, assert_refused, build
from tests.support.ranks import on_ranks


def _refusals():
    import diffusers

    supported = "supported models are WanTransformer3DModel"
    assert_refused(torch.nn.Linear(2, 2), TypeError, f"a Linear: the {supported}")
    vace = diffusers.WanVACETransformer3DModel(**WAN, vace_layers=[0])
    assert_refused(vace, TypeError, f"a WanVACETransformer3DModel: the {supported}")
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

    offloaded = copy.deepcopy(model)
    offloaded.enable_group_offload(model.device, num_blocks_per_group=1)
    assert_refused(offloaded, TypeError, "call parallelize before")


def test_a_refused_model_is_untouched():
    on_ranks(3, _refusals)


class CustomProcessor:
    pass


def _set_custom_processor(model):
    model.blocks[-1].attn1.set_processor(CustomProcessor())


def _set_first_block_cache(model):
    from diffusers import FirstBlockCacheConfig

    model.enable_cache(FirstBlockCacheConfig())


def _set_sea_cache(model):
    from diffusers.hooks import SeaCacheConfig

    model.enable_cache(SeaCacheConfig())


def _set_context_parallelism(model):
    from diffusers import ContextParallelConfig

    with mock.patch("torch.accelerator.device_count", return_value=1):  # it divides by this
        model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=3))


def _refused_either_side(change, message):
    model, inputs = build("wan")
    later = parallelize(copy.deepcopy(model))
    change(model)
    assert_refused(model, TypeError, message)
    change(later)
    with pytest.raises(TypeError, match=message):
        later(**inputs | {"hidden_states": inputs["hidden_states"][..., :6]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_set_custom_processor, "blocks.1.attn1 has the attention processor CustomProcessor"),
        (_set_first_block_cache, "FirstBlockCache"),
        (_set_sea_cache, "SeaCache"),
        (_set_context_parallelism, "enable_parallelism"),
    ],
)
def test_what_needs_all_tokens_is_refused_before_and_after(change, message):
    on_ranks(3, _refused_either_side, change, message)


def _bad_arguments():
    model, inputs = build("wan")
    parallelize(model)
    with pytest.raises(ValueError, match=r"timestep must be \[B\] or \[B, 20\]"):
        model(**inputs | {"timestep": inputs["timestep"][:, None].expand(2, 7)})
    video = inputs["hidden_states"]
    for args, kwargs in [((video,), inputs), ((), inputs | {"mask": None}), ((video,), {})]:
        with pytest.raises(TypeError, match=r"WanTransformer3DModel\.forward takes"):
            model(*args, **kwargs)

    from diffusers.models.attention_processor import Attention

    for name, value in (("residual_connection", True), ("rescale_output_factor", 2.0)):
        with pytest.raises(TypeError, match=name):
            Attention(8, processor=Processor(), **{name: value})(torch.ones(1, 2, 8))


def test_bad_arguments():
    on_ranks(3, _bad_arguments)
