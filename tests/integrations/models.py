"""Builds the models of `zoo.py`, and compares them with one device."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from seqfuse.integrations.diffusers import parallelize
from seqfuse.tools.accuracy import sizes, worst_error
from tests.integrations.zoo import ZOO
from tests.support import DEVICE
from tests.support.compare import cotangent

LEARNED = "hidden_states", "block_samples", "cap_feats"  # ends of the names of inputs, besides `x`


def build(name, grid=(2, 2, 5)):
    """A model and its inputs, from a name such as "wan: image, fused". `grid` counts patches."""
    import diffusers

    family, _, variant = name.partition(":")
    kind, describe = ZOO[family]
    options, inputs = describe(variant, *grid)
    model = getattr(diffusers, kind)(**options).eval()
    if family == "hunyuan15":  # its width of 2048 is not a setting
        model.context_embedder_2 = torch.nn.Linear(6, 48)
    with torch.no_grad():  # norms start as 1 and some embeddings as 0, which would hide a mix-up
        for path, parameter in model.named_parameters():
            if path.endswith("pad_token"):  # these start as whatever was in memory
                parameter.zero_()
            parameter += 0.05 * torch.randn_like(parameter)
    if "fused" in variant:
        model.fuse_qkv_projections()
    return model.to(DEVICE), moved(inputs, DEVICE)


def moved(inputs, where):
    """On a device, or in a dtype. Rotary tables stay in float32, as in the pipelines."""

    def move(tensor):
        return tensor.to(where) if where == DEVICE or tensor.is_floating_point() else tensor

    return {
        name: value
        if name == "image_rotary_emb" and where != DEVICE
        else tree_map_only(torch.Tensor, move, value)
        for name, value in inputs.items()
    }


def flat(output):
    """All tensors that a model returns, as one."""
    tensors = tree_leaves(tuple(output.values()) if isinstance(output, dict) else output)
    return tensors[0] if len(tensors) == 1 else torch.cat([each.flatten() for each in tensors])


def results(model, inputs, call=None, average=False, group=None):
    """The output, and the gradients of the latents, the text and the parameters."""
    learned = {
        name: tree_map_only(torch.Tensor, lambda tensor: tensor.detach().requires_grad_(), value)
        for name, value in inputs.items()
        if name == "x" or name.endswith(LEARNED)
    }
    model.zero_grad()
    output = flat((model if call is None else call)(**(inputs | learned)))
    output.backward(cotangent(output))
    found = {"output": output.detach()}
    for name, value in learned.items():
        found[name] = flat([leaf.grad for leaf in tree_leaves(value)])
    for name, parameter in model.named_parameters():
        if (grad := parameter.grad) is not None:
            found[name] = grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone()
    if average:
        names = [name for name, _ in model.named_parameters() if name in found]
        summed = torch.cat([found[name].flatten().double() for name in names])
        dist.all_reduce(summed, group=group)
        pieces = (summed / dist.get_world_size(group)).split([found[n].numel() for n in names])
        found |= {name: t.view(found[name].shape) for name, t in zip(names, pieces, strict=True)}
    return found


def assert_as_on_one_device(got, stock, inputs, dtype=torch.float32, call=None):
    """The accuracy rule, over all tensors as one.

    The largest error of a small tensor is mostly luck after so many layers, so each tensor is
    scaled by its largest value and the worst one counts.
    """
    plain = results(stock, inputs, call)
    norm = torch.linalg.vector_norm
    with (
        mock.patch.object(torch.Tensor, "float", torch.Tensor.double),  # as Wan's norms call it
        mock.patch("torch.linalg.vector_norm", lambda *a, dtype=None, **k: norm(*a, **k)),  # Cosmos
    ):
        truth = results(copy.deepcopy(stock).double(), moved(inputs, torch.float64))
    assert got.keys() == truth.keys()
    assert got["output"].dtype == plain["output"].dtype
    scales = sizes(truth)

    def joined(found):
        assert all(found[name].shape == truth[name].shape for name in truth)
        return {"all": torch.cat([found[n].double().flatten() / scales[n] for n in truth])}

    error = worst_error(joined(got), joined(plain), joined(truth), dtype)
    worst = max(truth, key=lambda name: (got[name] - truth[name]).abs().max() / scales[name])
    assert error.share <= 1, f"{worst}: error {error.ours:.3g}, and diffusers' is {error.plain:.3g}"


def compare(name, grid=(2, 2, 5), parallel=None, change=None):
    """`change` is applied to the stock model, and to the parallel one."""
    stock, inputs = build(name, grid)
    model = parallelize(copy.deepcopy(stock), parallel)
    for each in (stock, model) if change else ():
        torch.manual_seed(1)
        change(each)
    group = None if parallel is None else parallel.group
    assert_as_on_one_device(results(model, inputs, average=True, group=group), stock, inputs)


def assert_refused(model, error, message, parallel=None):
    def state():
        return [(type(module), dict(vars(module))) for module in model.modules()]

    before = state()
    with pytest.raises(error, match=message):
        parallelize(model, parallel)
    for (kind, old), (same_kind, new) in zip(before, state(), strict=True):
        assert kind is same_kind and old.keys() == new.keys()
        assert all(old[name] is new[name] for name in old)


def with_lora(model, wrap=False):
    """On every linear layer and convolution, those that split and gather included."""
    import peft

    kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d)
    targets = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    torch.manual_seed(1)
    if wrap:
        return peft.get_peft_model(model, config)
    if hasattr(model, "add_adapter"):
        model.add_adapter(config)
        return model
    return peft.inject_adapter_in_model(config, model)


def layers_of(model):
    return [module for module in model.modules() if hasattr(module, "processor")]


def with_subclassed_processors(model):
    """Each layer gets a subclass of its processor, which halves what that returns."""
    for layer in layers_of(model):
        kind = type(layer.processor)

        @functools.wraps(kind.__call__)  # the layers pass on only the arguments that it names
        def call(self, *args, kind=kind, **kwargs):
            return tree_map_only(
                torch.Tensor, lambda y: y / 2, kind.__call__(self, *args, **kwargs)
            )

        layer.processor = type("Halving", (kind,), {"__call__": call})()


@contextlib.contextmanager
def mixed_precision():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    try:
        yield Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
