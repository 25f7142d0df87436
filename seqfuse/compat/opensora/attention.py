"""Open-Sora's self-attention."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from seqfuse.comm.agreement import exchange_sizes, raising_together, shape_around
from seqfuse.comm.group import SequenceParallel, rank_and_size
from seqfuse.comm.joining import learning
from seqfuse.compat.opensora.communication import current_parallel
from seqfuse.compat.opensora.positions import Positions, positions
from seqfuse.compat.opensora.rotary import Revision, embedding_behind, exact_frequencies
from seqfuse.core import checks
from seqfuse.core.records import replaced
from seqfuse.layout.cache import TABLES
from seqfuse.layout.heads import HeadLayout
from seqfuse.layout.rope import Rope
from seqfuse.nn.children import Children
from seqfuse.nn.norm import NormChildren, RMSNorm, reason_to_call_norms
from seqfuse.nn.self_attention import self_attention
from seqfuse.ops import api, attention_checks


class Attention(nn.Module):
    """Full or windowed self-attention, with Open-Sora's arguments and state.

    Args:
        norm_layer: built as `norm_layer(head_dim)`. The default, and torch's RMSNorm and
            LayerNorm, are fused.
        enable_flash_attn: has no effect; `seqfuse.use_backend` selects the kernels.
        rope: a function that rotates along axis -2. The `rotate_queries_or_keys` of a rotary
            embedding becomes tables, which are fused; anything else is called.
        qk_norm_legacy: rotate before the norm, with one flat position per token.
        kernel_size: a window size per grid axis of `x[B, *grid, C]`; negative is the whole axis.
        shift_window: shift the windows by half their size.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        norm_layer: Callable[[int], nn.Module] = RMSNorm,
        enable_flash_attn: bool = False,
        rope: Callable[..., Tensor] | None = None,
        qk_norm_legacy: bool = False,
        kernel_size: Sequence[int] | None = None,
        shift_window: bool = False,
    ) -> None:
        super().__init__()
        self.head_dim = checks.head_size("dim", dim, num_heads)
        checks.flag("qk_norm", qk_norm)
        if rope is not None and not callable(rope):
            raise TypeError(f"rope must be callable, got {type(rope).__name__}")
        if kernel_size is not None:
            _check_kernel_size(kernel_size, three_d=rope is not None and not qk_norm_legacy)
        elif shift_window:
            warnings.warn("shift_window has no effect without kernel_size", stacklevel=2)
        self.dim, self.num_heads, self.scale = dim, num_heads, self.head_dim**-0.5
        self.enable_flash_attn, self.qk_norm_legacy = enable_flash_attn, qk_norm_legacy
        self.kernel_size, self.shift_window, self.is_causal = kernel_size, shift_window, False
        self.rope = rope is not None
        # In a tuple, so that a module among them adds nothing to this layer's state.
        self._rotary = (rope, embedding_behind(rope))

        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.q_norm = norm_layer(self.head_dim) if qk_norm else nn.Identity()
        self.k_norm = norm_layer(self.head_dim) if qk_norm else nn.Identity()
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(
        self, x: Tensor, scale: float | None = None, H: int | None = None, W: int | None = None
    ) -> Tensor:
        """`x[B, N, C]`, or `[B, *grid, C]` with `kernel_size`, to the same shape.

        Args:
            scale: divides the rotary positions along h and w.
            H, W: view the N tokens as `(H, W, T)` for the rotation. In a shard, H is its own.
        """
        window, shift = self._window()
        request = api.Request(
            window=window,
            shift=shift,
            causal=self.is_causal,
            scale=checks.constant(self.scale),
            dropout_p=self.attn_drop.p if self.attn_drop.training else 0.0,
            parallel=self._parallel(),
        )
        rotates_3d = self.rope and not self.qk_norm_legacy
        frame = (
            (H, W) if rotates_3d and window is None and H is not None and W is not None else None
        )
        with raising_together(request.peers):
            frames = self._check(x, scale, frame)
        sizes: tuple[int, ...] = (x.shape[1],)
        rank = 0
        if request.parallel is not None:
            sizes, frames, alike = self._shards(x, scale, frame, frames, request)
            rank = rank_and_size(request.parallel.group_name)[0]
            if alike:  # otherwise the op makes an exchange of its own
                request = replaced(request, shard_sizes=sizes)

        tokens, rotate = x, None
        if frame is not None:  # a shard is whole rows of h, so it is a shard of that grid too
            tokens = torch.unflatten(x, 1, (*frame, frames))
            sizes = tuple(size // (frame[1] * frames) for size in sizes)
            if request.shard_sizes is not None:
                request = replaced(request, shard_sizes=sizes)
        if self.rope:
            three_d = rotates_3d and (window is not None or frame is not None)
            grid = (sum(sizes), *tokens.shape[2:-1])
            places = positions(grid, window, shift, three_d, scale, self.head_dim)
            tables, rotate = self._rotation(places, x.device, sum(sizes[:rank]))
            request = replaced(request, rope=tables)
        children, layout = self._children()
        y = self_attention(children, tokens, self.dim, layout, request, rotate, self.qk_norm_legacy)
        out: Tensor = self.proj_drop(y if frame is None else y.flatten(1, 3))
        return out

    def _parallel(self) -> SequenceParallel | None:
        return None

    def _window(self) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
        if self.kernel_size is None:
            return None, None
        window = tuple(max(size, -1) for size in self.kernel_size)
        return window, tuple(max(size, 0) // 2 for size in window) if self.shift_window else None

    def _check(self, x: Tensor, scale: float | None, frame: tuple[int, int] | None) -> int:
        """Check `x`, and return T: the number of tokens at each (h, w), or 0 on an empty shard."""
        attention_checks.tokens("x", x, self.dim)
        axes = 1 if self.kernel_size is None else len(self.kernel_size)
        if x.dim() != axes + 2:
            raise ValueError(
                f"x must have {axes} token axes for kernel_size={self.kernel_size}, "
                f"got shape {tuple(x.shape)}"
            )
        if scale is not None and checks.varying_number("scale", scale, 0) == 0:
            raise ValueError("scale must be positive, got 0")
        if frame is None:
            return 0
        checks.positive_int("W", frame[1])
        if x.shape[1] == 0 and frame[0] == 0:
            return 0
        checks.positive_int("H", frame[0])
        if x.shape[1] == 0 or x.shape[1] % (frame[0] * frame[1]):
            raise ValueError(
                f"H·W = {frame[0]}·{frame[1]} must divide the {x.shape[1]} tokens of x"
            )
        return x.shape[1] // (frame[0] * frame[1])

    def _shards(
        self,
        x: Tensor,
        scale: float | None,
        frame: tuple[int, int] | None,
        frames: int,
        request: api.Request,
    ) -> tuple[tuple[int, ...], int, bool]:
        """Every rank's length along axis 1, T, and whether all are known to learn the same tensors.

        Positions need them before the op runs. Compiled, the lengths are taken to be equal.
        """
        assert request.parallel is not None
        group = request.parallel.group_name
        if torch.compiler.is_compiling():
            return (x.shape[1],) * rank_and_size(group)[1], frames, False
        call = {
            "the shape of x": shape_around(x.shape, 1),
            "the dtype of x": x.dtype,
            "autocast": torch.is_autocast_enabled(x.device.type)
            and torch.get_autocast_dtype(x.device.type),
            "scale": scale,
            "W": frame and frame[1],
            "num_heads": self.num_heads,
            "kernel_size": request.window,
            "shift_window": request.shift,
            "is_causal": request.causal,
            "attn_drop": request.dropout_p,
            "rope": self.rope,
            "the path (fused, or calling its children)": self._fused(x),
            **request.parallel.settings,
        }
        learns = learning([x, *self.parameters()])
        sizes, all_frames, learned = exchange_sizes(group, (x.shape[1], frames, learns), call)
        if len(set(all_frames) - {0}) > 1:
            raise ValueError(
                f"ranks disagree on N / (H·W), where H is the local height: {all_frames}"
            )
        return sizes, max(*all_frames, 1), len(set(learned)) == 1

    def _children(self) -> tuple[Children, HeadLayout]:
        children = Children(self.qkv, NormChildren(self.q_norm, self.k_norm), self.proj)
        return children, HeadLayout(self.num_heads, self.num_heads, self.head_dim)

    def _fused(self, x: Tensor) -> bool:
        children, layout = self._children()
        reason = children.reason_to_call_linears()
        return (reason or reason_to_call_norms([children.norms], layout, x)) is None

    def _rotation(
        self, places: Positions, device: torch.device, offset: int
    ) -> tuple[Rope | None, Callable[[Tensor], Tensor] | None]:
        """Tables for the op, or else a function that rotates this rank's q or k."""
        function, embedding = self._rotary
        assert function is not None
        if embedding is None or not places.tabular:
            return None, lambda x: places.call(function, x, offset)

        def build() -> Rope:
            return places.tables(exact_frequencies(embedding, device))

        if torch.compiler.is_compiling():
            tables = build()
        else:
            assert isinstance(embedding.freqs, Tensor)
            tables = TABLES.get((places, device, Revision(embedding.freqs)), build)
        if not self.qk_norm_legacy:
            return tables, None

        def rotate(x: Tensor) -> Tensor:
            own = slice(offset, offset + x.shape[1])
            return Rope(tables.cos[own], tables.sin[own]).rotate(x)

        return None, rotate


class SeqParallelAttention(Attention):
    """`Attention` on a shard of axis 1, over the group of `set_sequence_parallel_group`.

    Shards may be uneven, except under `torch.compile`, and need not align with windows.

    Args:
        temporal: without `kernel_size`, x holds whole sequences, and nothing is exchanged.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        norm_layer: Callable[[int], nn.Module] = RMSNorm,
        enable_flash_attn: bool = False,
        rope: Callable[..., Tensor] | None = None,
        qk_norm_legacy: bool = False,
        kernel_size: Sequence[int] | None = None,
        shift_window: bool = False,
        temporal: bool = False,
    ) -> None:
        super().__init__(
            dim, num_heads, qkv_bias, qk_norm, attn_drop, proj_drop, norm_layer,
            enable_flash_attn, rope, qk_norm_legacy, kernel_size, shift_window,
        )  # fmt: skip
        self.temporal = temporal

    def _parallel(self) -> SequenceParallel | None:
        parallel = current_parallel()
        return None if self.temporal and self.kernel_size is None else parallel


def _check_kernel_size(kernel_size: Sequence[int], three_d: bool) -> None:
    if not isinstance(kernel_size, (list, tuple)) or not all(map(checks.is_int, kernel_size)):
        raise TypeError(f"kernel_size must be a tuple of ints, got {kernel_size!r}")
    if not kernel_size or 0 in kernel_size:
        raise ValueError(f"kernel_size needs an entry per grid axis, none 0, got {kernel_size}")
    if three_d and (len(kernel_size) < 2 or min(kernel_size[:2]) < 0):
        raise ValueError(f"with rope, kernel_size must begin with two sizes, got {kernel_size}")
