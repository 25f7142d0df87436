"""`convert`: turn a model's `nn.MultiheadAttention` layers into ours."""

import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from seqfuse.comm.group import SequenceParallel
from seqfuse.nn.multihead_attention import input_checks
from seqfuse.nn.multihead_attention.module import MultiheadAttention, no_fast_path

Model = TypeVar("Model", bound=nn.Module)

# For each class that was converted, the one that its instances became.
_CLASSES: dict[type[Any], type[Any]] = {nn.MultiheadAttention: MultiheadAttention}


def convert(model: Model, parallel: SequenceParallel | None = None) -> Model:
    """Make every `nn.MultiheadAttention` in `model` a `seqfuse.nn.MultiheadAttention`, in place.

    Each layer stays the same object and only changes class. So its parameters, hooks and training
    mode are kept, and an optimiser built earlier still works. If one layer cannot be converted,
    this raises and changes none.

    Args:
        parallel: given to every layer, also those that are ours already. Nothing is split for
            you: pass the model shards, and masks for the whole sequence.

    Example:
        >>> layer = convert(nn.TransformerEncoderLayer(64, 4))
        >>> isinstance(layer.self_attn, MultiheadAttention)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    input_checks.parallel(parallel)
    modules = dict(model.named_modules())
    obstacles = [
        f"{name or 'the model'} {reason}"
        for name, module in modules.items()
        if (reason := _obstacle(module))
    ]
    if obstacles:
        raise TypeError("nothing was converted, because " + "; ".join(obstacles))
    layers = [module for module in modules.values() if isinstance(module, nn.MultiheadAttention)]
    if not layers:
        message = f"model ({type(model).__name__}) has no nn.MultiheadAttention to convert"
        if parallel is not None:
            raise ValueError(f"{message}, so its shards would not attend to each other")
        warnings.warn(message, stacklevel=2)

    stock = [layer for layer in layers if not isinstance(layer, MultiheadAttention)]
    classes = [_class_for(layer) for layer in stock]  # before any change, since this may raise
    for layer, kind in zip(stock, classes, strict=True):
        layer.__class__ = kind
        layer.register_forward_pre_hook(no_fast_path)
    for layer in layers:
        assert isinstance(layer, MultiheadAttention)
        layer.parallel = parallel
    for module in modules.values():
        if isinstance(module, nn.TransformerEncoder):
            # It would trade the padding mask for nested tensors, cut to this rank's length.
            module.use_nested_tensor = False
    return model


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        compiled = getattr(module, "original_name", None) == "MultiheadAttention"
        return "is compiled by TorchScript" if compiled else None
    if not isinstance(module, nn.MultiheadAttention) or isinstance(module, MultiheadAttention):
        return None
    if type(module).forward is not nn.MultiheadAttention.forward:
        return f"is a {type(module).__qualname__}, which has its own forward"
    if "forward" in vars(module):
        return "has had its forward replaced"
    if hasattr(module, "parallel"):
        return "already has an attribute named parallel"
    return None


def _class_for(layer: nn.MultiheadAttention) -> type[Any]:
    if not parametrize.is_parametrized(layer):
        return _with_our_forward(type(layer))
    # torch gives such a layer a class of its own, and goes back to its base to undo that.
    own = type(layer)
    return type(own.__name__, (_with_our_forward(own.__bases__[0]),), dict(vars(own)))


def _with_our_forward(kind: type[Any]) -> type[Any]:
    if kind in _CLASSES:
        return _CLASSES[kind]

    def reduce(layer: nn.Module, protocol: int) -> tuple[object, ...]:
        return _blank, (kind,), layer.__getstate__()  # pickle cannot find this class by name

    _CLASSES[kind] = type(kind.__name__, (kind, MultiheadAttention), {"__reduce_ex__": reduce})
    return _CLASSES[kind]


def _blank(kind: type[Any]) -> object:
    return object.__new__(_with_our_forward(kind))
