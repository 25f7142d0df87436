"""Tiny random diffusers models in every released variant, and the comparison with one device."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from seqfuse.integrations.diffusers import parallelize
from seqfuse.tools.accuracy import sizes, worst_error
from tests.support import DEVICE
from tests.support.compare import cotangent

HEADS, TEXT = 4, 5  # the heads do not divide among three ranks
WAN = {
    "num_attention_heads": HEADS, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4,
    "text_dim": 8, "freq_dim": 16, "ffn_dim": 16, "num_layers": 2, "rope_max_seq_len": 16,
}  # fmt: skip
COGVIDEOX = {
    "num_attention_heads": HEADS, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4,
    "time_embed_dim": 8, "text_embed_dim": 8, "num_layers": 2, "max_text_seq_length": TEXT,
}  # fmt: skip
LATTE = {
    "num_attention_heads": HEADS, "attention_head_dim": 8, "in_channels": 4, "out_channels": 8,
    "num_layers": 2, "patch_size": 2, "caption_channels": 8, "cross_attention_dim": 32,
    "attention_bias": True, "activation_fn": "gelu-approximate", "norm_type": "ada_norm_single",
    "norm_elementwise_affine": False, "sample_size": 8,
}  # fmt: skip


def wan(variant, frames, height, width):
    from diffusers import WanTransformer3DModel

    options, inputs = {}, {"hidden_states": torch.randn(2, 4, frames, 2 * height, 2 * width)}
    if "image" in variant:
        options = {"image_dim": 6, "added_kv_proj_dim": HEADS * 12}
        inputs["encoder_hidden_states"] = torch.randn(2, 512, 8)
        inputs["encoder_hidden_states_image"] = torch.randn(2, 3, 6)
    if "first and last" in variant:
        options["pos_embed_seq_len"] = 6
        inputs["encoder_hidden_states_image"] = torch.randn(4, 3, 6)
    if "image" in variant and "spread" in variant:
        # Otherwise the 512 values differ little beside their bias, and the gradient of the keys'
        # bias cancels so far that its error, ours or diffusers', is mostly luck.
        for name in ("encoder_hidden_states", "encoder_hidden_states_image"):
            inputs[name] *= 3
    if "per token" in variant:
        inputs["timestep"] = torch.randint(1000, (2, frames * height * width))
    if "one column" in variant:
        inputs["timestep"] = torch.tensor([[10], [700]])
    return WanTransformer3DModel(**WAN, **options), inputs


def cogvideox(variant, frames, height, width):
    from diffusers import CogVideoXTransformer3DModel

    depth = 2 if "1.5" in variant else 1
    options = {"sample_height": 2 * height, "sample_width": 2 * width}
    options["sample_frames"] = 4 * frames * depth - 3
    inputs = {"hidden_states": torch.randn(2, frames * depth, 4, 2 * height, 2 * width)}
    tokens = frames * height * width
    if "rotary" in variant:
        options["use_rotary_positional_embeddings"] = True
        angles = (6 * torch.rand(tokens, 8)).repeat_interleave(2, -1)
        inputs["image_rotary_emb"] = angles.cos(), angles.sin()
    if "learned" in variant:
        options["use_learned_positional_embeddings"] = True
    if "1.5" in variant:
        options |= {"patch_size_t": 2, "patch_bias": False, "ofs_embed_dim": 8}
        inputs["ofs"] = torch.tensor([2.0])
    if "mask" in variant:
        keep = torch.ones(2, 1, TEXT + tokens, dtype=torch.bool)
        keep[0, :, 2:TEXT] = keep[1, :, -1] = False
        inputs["attention_kwargs"] = {"attention_mask": keep.to(DEVICE)}
    return CogVideoXTransformer3DModel(**COGVIDEOX, **options), inputs


def latte(variant, frames, height, width):
    from diffusers import LatteTransformer3DModel

    inputs = {"hidden_states": torch.randn(2, 4, frames, 2 * height, 2 * width)}
    keep = torch.rand(2 * frames, height * width if "per patch" in variant else 1, TEXT) < 0.6
    keep[..., 0] = True
    if "mask" in variant:
        inputs["encoder_attention_mask"] = keep if "boolean" in variant else -10000.0 * ~keep
    if "no temporal" in variant:
        inputs["enable_temporal_attentions"] = False
    options = LATTE | {"attention_bias": "no bias" not in variant}
    return LatteTransformer3DModel(**options, video_length=frames), inputs


def build(name, grid=(2, 2, 5)):
    """A model and its inputs, from a name such as "wan: image, fused". `grid` counts patches."""
    family, _, variant = name.partition(":")
    model, inputs = {"wan": wan, "cogvideox": cogvideox, "latte": latte}[family](variant, *grid)
    with torch.no_grad():  # norms start as 1 and some embeddings as 0, which would hide a mix-up
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    if "fused" in variant:
        model.fuse_qkv_projections()
    usual = {"timestep": torch.tensor([10, 700]), "encoder_hidden_states": torch.randn(2, TEXT, 8)}
    return model.to(DEVICE), moved(usual | inputs, DEVICE)


def moved(inputs, where):
    """On a device, or in a dtype. Rotary tables stay in float32, as in the pipelines."""

    def move(value):
        if isinstance(value, tuple) and where == DEVICE:
            return tuple(map(move, value))
        movable = torch.is_tensor(value) and (where == DEVICE or value.is_floating_point())
        return value.to(where) if movable else value

    return {name: move(value) for name, value in inputs.items()}


def results(model, inputs, call=None, average=False, group=None):
    """The output, and the gradients of the video, the text and the parameters."""
    learned = {
        name: inputs[name].detach().requires_grad_()
        for name in ("hidden_states", "encoder_hidden_states")
    }
    model.zero_grad()
    output = (model if call is None else call)(**(inputs | learned))[0]
    output.backward(cotangent(output))
    found = {"output": output.detach()} | {name: t.grad for name, t in learned.items()}
    for name, parameter in model.named_parameters():
        if (grad := parameter.grad) is not None:
            found[name] = grad.full_tensor() if hasattr(grad, "full_tensor") else grad.clone()
    if average:
        names = [name for name, _ in model.named_parameters() if name in found]
        flat = torch.cat([found[name].flatten().double() for name in names])
        dist.all_reduce(flat, group=group)
        pieces = (flat / dist.get_world_size(group)).split([found[n].numel() for n in names])
        found |= {name: t.view(found[name].shape) for name, t in zip(names, pieces, strict=True)}
    return found


def assert_as_on_one_device(got, stock, inputs, dtype=torch.float32, call=None):
    """The accuracy rule, over all tensors as one.

    The largest error of a small tensor is mostly luck after so many layers, so each tensor is
    scaled by its largest value and the worst one counts.
    """
    plain = results(stock, inputs, call)
    with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):  # as Wan's norms call it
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


def compare(name, grid=(2, 2, 5), parallel=None):
    stock, inputs = build(name, grid)
    model = parallelize(copy.deepcopy(stock), parallel)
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
