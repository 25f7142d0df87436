"""Seeded inputs for the property tests."""

import math
import random
from dataclasses import dataclass, replace

import torch

import seqfuse
from tests.support import DEVICE, ON_GPU, reference
from tests.support.compare import assert_accurate

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class NormCase:
    """A `QKNorm`. Each side is "head", "across" or None."""

    kind: str = "rms"
    q: str | None = "head"
    k: str | None = "head"
    biases: str = ""  # the sides that have one

    @classmethod
    def draw(cls, rng):
        kind, scopes = rng.choice(["rms", "layer"]), ["head", "across", "across", None]
        q = rng.choice(scopes[:3])
        sides = rng.sample([q, rng.choice([q, q, *scopes])], 2)
        biased = [name for name, own in zip("qk", sides, strict=True) if own and kind == "layer"]
        return cls(kind, *sides, "".join(name for name in biased if rng.random() < 0.8))


WAN, COGVIDEOX = NormCase("rms", "across", "across"), NormCase("layer", biases="qk")


@dataclass(frozen=True)
class Case:
    grid: tuple
    samples: int = 2
    heads: int = 2
    head_dim: int = 16
    dtype: torch.dtype = torch.float32
    window: tuple | None = None
    shift: tuple | None = None
    causal: bool = False
    scale: float | None = None
    softcap: float | None = None
    rope: str | None = None  # the pairing
    rope_shape: tuple | None = None  # by default, the grid and the whole head
    layout: str = "dense"
    key_heads: int | None = None
    qk_norm: NormCase | None = None
    # `attention` only
    key_grid: tuple | None = None
    key_lengths: tuple | None = None
    lse: bool = False
    # `attention_block` only
    norm: bool = False  # by the shorthand
    separate: str = ""  # which of "weight" and "bias" are given as tuples
    biases: bool = True
    width: int | None = None

    def random(self, *shape, size=1.0):
        return (torch.randn(shape) * size).to(DEVICE, self.dtype)

    def activation(self, *shape):
        """Random values in this case's memory layout."""
        if self.layout == "transposed":
            return self.random(shape[1], shape[0], *shape[2:]).transpose(0, 1)
        if self.layout == "offset":
            return self.random(math.prod(shape) + 1)[1:].view(shape)
        if self.layout == "padded":
            return self.random(*shape[:-1], shape[-1] + 3)[..., : shape[-1]]
        if self.layout == "stepped":
            return self.random(*shape[:-1], 2 * shape[-1])[..., ::2]
        return self.random(*shape)

    def options(self):
        options = {name: getattr(self, name) for name in ("window", "shift", "causal", "scale")}
        options |= {} if self.softcap is None else {"softcap": self.softcap}
        if self.rope:  # the two channels of a pair get different angles
            shape = self.rope_shape or (*self.grid, 1, self.head_dim // 2 * 2)
            angles = 6 * torch.rand(shape).to(DEVICE)
            options["rope"] = seqfuse.Rope(angles.cos(), angles.sin(), self.rope)
        return options | ({} if self.key_lengths is None else {"key_lengths": self.key_lengths})

    def qkv(self):
        keys = self.samples, *(self.key_grid or self.grid), self.key_heads or self.heads
        q = self.activation(self.samples, *self.grid, self.heads, self.head_dim)
        return (
            {"q": q}
            | {name: self.activation(*keys, self.head_dim) for name in "kv"}
            | self.norm_tensors()
        )

    def norm_tensors(self):
        """The parameters of `qk_norm`, under the names that `assembled` takes."""
        tensors, norm = {}, self.qk_norm
        sides = ("q", self.heads), ("k", self.key_heads or self.heads)
        for side, heads in sides if norm else ():
            if scope := getattr(norm, side):
                width = self.head_dim * (heads if scope == "across" else 1)
                tensors[f"norm_{side}_weight"] = 1 + self.random(width, size=0.2)
                if side in norm.biases:
                    tensors[f"norm_{side}_bias"] = self.random(width, size=0.3)
        return tensors

    def block(self):
        inner = self.heads * self.head_dim
        width, rows = (
            self.width or inner,
            inner + 2 * (self.key_heads or self.heads) * self.head_dim,
        )
        tensors = {
            "x": self.activation(self.samples, *self.grid, width),
            "qkv_weight": self.random(rows, width, size=width**-0.5),
            "qkv_bias": self.random(rows, size=0.3) if self.biases else None,
            "out_weight": self.random(width, inner, size=inner**-0.5),
            "out_bias": self.random(width) if self.biases else None,
        }
        if self.norm:
            tensors |= {f"{n}_norm_weight": 1 + self.random(self.head_dim, size=0.2) for n in "qk"}
        return tensors | self.norm_tensors()

    def block_options(self):
        grouped = {"num_kv_heads": self.key_heads} if self.key_heads else {}
        return self.options() | {"num_heads": self.heads} | grouped

    def assembled(self, op, formula=False):
        """`op`, as a function of plain tensors: it makes the `QKNorm`, and any tuples."""

        def run(**arguments):
            if self.qk_norm:
                names = "q_weight", "k_weight", "q_bias", "k_bias"
                tensors = {name: arguments.pop(f"norm_{name}", None) for name in names}
                arguments["qk_norm"] = seqfuse.QKNorm(**tensors, kind=self.qk_norm.kind, eps=0.01)
            for name in () if formula else self.separate.split():
                if (packed := arguments.get(f"qkv_{name}")) is not None:
                    heads = self.heads, *[self.key_heads or self.heads] * 2
                    pieces = packed.split([n * self.head_dim for n in heads])
                    arguments[f"qkv_{name}"] = tuple(piece.clone() for piece in pieces)
            return op(**arguments)

        return run


def check_attention(case, backend, attention=None, terms=0.0, **more):
    """`more` are further tensors, such as a bias."""
    options = case.options() | {"return_lse": case.lse}
    attention = attention or case.assembled(seqfuse.attention)
    formula = case.assembled(reference.attention, formula=True)
    with seqfuse.use_backend(backend):
        assert_accurate(
            lambda **tensors: attention(**tensors, **options),
            lambda **tensors: formula(**tensors, **options),
            case.qkv() | more,
            terms,
        )


def check_block(case, backend, block=None, **more):
    options, block = case.block_options(), block or case.assembled(seqfuse.attention_block)
    formula = case.assembled(reference.attention_block, formula=True)
    with seqfuse.use_backend(backend):
        assert_accurate(
            lambda **tensors: block(**tensors, **options),
            lambda **tensors: formula(**tensors, **options),
            case.block() | more,
        )


def far(values, axis):
    """`values`, with the last index of `axis` past element 2³¹ of an otherwise untouched buffer."""
    strides = list(values.contiguous().stride())
    strides[axis] = (2**31 + 2**20) // (values.shape[axis] - 1) // 8 * 8
    storage = torch.UntypedStorage(values.itemsize * (2**31 + 2**21), device=DEVICE)
    return values.new_empty(0).set_(storage, 0, values.shape, strides).copy_(values)


LARGE_SCORES = ("far apart", "far apart, causal", "one key each", "all high", "all low")


def with_large_scores(case, kind):
    """q, k and v whose scores reach ±10⁴, for a head of 16."""
    q, k, v = case.qkv().values()
    if kind.startswith("far apart"):
        q, k = 60 * q, 60 * k
    elif kind == "one key each":
        q = k = 200 * torch.nn.functional.normalize(k, dim=-1)
    else:
        q[..., 0], k[..., 0] = 200, 200 if kind == "all high" else -200
    return {"q": q, "k": k, "v": v}


def draw(seed, most_tokens=1500 if ON_GPU else 200):
    """A case with a random geometry, dtype, head size and memory layout."""
    rng = random.Random(seed)
    axes = rng.randint(1, 3)
    grid = tuple(rng.randint(1, round(most_tokens ** (1 / axes))) for _ in range(axes))
    case = Case(
        grid,
        samples=rng.randint(1, 3),
        heads=rng.randint(1, 3),
        head_dim=rng.choice([4, 10, 16, 24, 40, 64, 72, 80, 88, 128]),
        dtype=DTYPES[seed % 3],
        causal=rng.random() < 0.3,
        scale=rng.choice([None, None, 0.1]),
        layout=rng.choice(["dense", "dense", "transposed", "offset", "padded", "stepped"]),
        lse=rng.random() < 0.3,
        norm=rng.random() < 0.6,
        biases=rng.random() < 0.7,
        width=rng.choice([None, 20, 64]),
    )
    if rng.random() < 0.7:
        window = tuple(rng.choice([-1, 1, rng.randint(1, n + 2), rng.randint(1, n)]) for n in grid)
        shift = tuple(rng.randint(0, 9) for _ in grid) if rng.random() < 0.5 else None
        case = replace(case, window=window, shift=shift)
    if rng.random() < 0.6:
        full = (case.samples, *grid, case.heads)
        shape = [n if rng.random() < 0.6 else 1 for n in full][rng.randint(0, 1) :]
        width = rng.choice([case.head_dim, 2 * rng.randint(1, case.head_dim // 2)])
        case = replace(case, rope=rng.choice(["adjacent", "halves"]), rope_shape=(*shape, width))
    return case
