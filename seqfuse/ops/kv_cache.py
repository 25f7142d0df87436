"""`KVCache`: the keys and values of the frames that one layer has generated so far."""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from seqfuse.core.torch_internals import never_compiled
from seqfuse.layout.sparse.boxes import checked_window

# An op takes only tensors, so it finds a cache by a number in one. The compiler then sees nothing
# of what the cache holds, and one graph serves all steps and layers.
_caches: weakref.WeakValueDictionary[int, "KVCache"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class KVCache:
    """Lets a layer generate a video one chunk of frames at a time, with `ChunkCausal`'s numbers.

    Give each layer its own. A call with `cache=` attends to its own chunk and to the cached frames,
    which take no gradient. Frames lie along the first grid axis. Under `parallel` each rank keeps
    its own heads, so the cache never travels.

    Args:
        window: the most frames that a chunk sees, its own and the sink's included. None is all.
        sink: the first frames, which stay visible when the window has moved on.

    Example:
        >>> import seqfuse
        >>> layer, cache = seqfuse.nn.SelfAttention(16, 2), KVCache(window=6, sink=1)
        >>> for chunk in torch.randn(4, 1, 2, 3, 3, 16):  # each is [B, 2 frames, H, W, C]
        ...     y = layer(chunk, cache=cache)
        ...     cache.commit()
        >>> cache.frames
        8
    """

    _kept: Tensor | None  # [2, B, frames, tokens, heads, D]: the sink, then the rest
    _layout: Mapping[str, object]
    _last: tuple[Tensor, Mapping[str, object]] | None

    def __init__(self, window: int | None = None, sink: int = 0) -> None:
        self.window, self.sink = checked_window(window, sink, 1)
        self._register()
        self.reset()

    @never_compiled
    def commit(self) -> None:
        """Keep the k and v of the last call. Until then, denoising steps may repeat a chunk."""
        if self._last is None:
            raise ValueError("cache has nothing to commit: call the layer with it first")
        (fresh, layout), self._last = self._last, None
        self._kept, self._layout = torch.cat([*self._visible(fresh.shape[2]), fresh], 2), layout
        self.frames += fresh.shape[2]

    @never_compiled
    def reset(self) -> None:
        """Forget all frames."""
        self.frames = 0  # committed so far, whether they are still kept or not
        self._kept, self._layout, self._last = None, {}, None

    @property
    def nbytes(self) -> int:
        """What this rank keeps of the committed frames."""
        return 0 if self._kept is None else self._kept.nbytes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __repr__(self) -> str:
        return f"KVCache(window={self.window}, sink={self.sink}) with {self.frames} frames"

    def _register(self) -> None:
        number = next(_numbers)
        with torch.inference_mode(False):
            self.handle, _caches[number] = torch.tensor([number], device="cpu"), self

    def _begin(self, frames: int, layout: Mapping[str, object]) -> list[Tensor]:
        """What a chunk of so many `frames` sees. Raises unless it is laid out as the others."""
        checked_window(self.window, self.sink, frames)
        for name, kept in self._layout.items():
            if layout[name] != kept:
                raise ValueError(
                    f"cache holds frames with {name} {kept}, but this call has {layout[name]}: "
                    "reset it, or give each layer its own"
                )
        return [part.flatten(2, 3) for part in self._visible(frames)]

    def _end(self, fresh: Tensor, layout: Mapping[str, object]) -> None:
        self._last = fresh, layout

    def _visible(self, later: int) -> list[Tensor]:
        """The kept frames that stay visible once so many `later` frames have come."""
        if self._kept is None:
            return []
        sink, rest = self._kept.tensor_split([self.sink], 2)
        if self.window is not None:
            rest = rest[:, :, max(0, rest.shape[2] - (self.window - self.sink - later)) :]
        return [sink, rest]


def cache_behind(handle: Tensor) -> KVCache:
    return _caches[int(handle)]
