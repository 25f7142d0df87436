"""Run by `test_machine_code.py` in a process without the interpreter."""

import os
import sys
from dataclasses import replace

import torch

import seqfuse
from bench import launches
from seqfuse.kernels.runtime.offline import Compiler, compiling


def models():
    for name in ("temporal-16", "opensora-720p-windowed", "learned-bias", "ring-step"):
        (launches.WORKLOADS | launches.OPTIONS)[name](torch.bfloat16)


def lengths():
    for length in range(1000, 3000, 101):
        q = launches.meta(1, length, 2, 32, dtype=torch.half, grad=False)
        with seqfuse.use_backend("triton"):
            seqfuse.attention(q, q, q)


def variants(few=False):
    """The property tests' cases, and the extremes of head size in each dtype."""
    from tests.support.cases import DTYPES, Case, draw

    os.environ.pop("TRITON_INTERPRET", None)
    cases = [draw(seed, 200) for seed in range(100, 124)]
    for dtype in DTYPES[::2]:
        for head_dim in (1, 128, 256):
            for length in (128, 300):
                rope = "halves" if head_dim > 1 else None
                cases.append(Case((length,), head_dim=head_dim, dtype=dtype, norm=True, rope=rope))
    if few:  # rope with and without a norm and an index, on layers whose projection has one step
        small = Case((5, 4), dtype=torch.float16, window=(-1, 1), rope="adjacent")
        cases = [
            small,
            replace(small, rope_shape=(5, 1, 1, 8)),
            replace(small, rope="halves", norm=True),
        ]
        cases += [replace(small, window=None, causal=True)]
    for index, case in enumerate(cases):
        options = case.options()
        if case.rope:
            options["rope"] = options["rope"].to("meta")
        if case.window is None and index % 2:
            length = torch.Size(case.grid).numel()
            options |= {"bias": launches.meta(length, length, dtype=case.dtype), "dropout_p": 0.1}
        tensors = {
            name: None
            if t is None
            else torch.empty_strided(
                t.shape, t.stride(), dtype=t.dtype, device="meta"
            ).requires_grad_()
            for name, t in case.block().items()
        }
        for backend in ("fused", "triton"):
            with seqfuse.use_backend(backend):
                launches.backward(
                    seqfuse.attention_block(**tensors, **options, num_heads=case.heads)
                )
        print(index, case, file=sys.stderr)


if __name__ == "__main__":
    which, arch = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 90
    with compiling(Compiler(arch)) as codes, launches.real_ops_on_meta():
        {"models": models, "lengths": lengths, "variants": variants, "few": lambda: variants(True)}[
            which
        ]()
    print(len(set(codes)) if which == "lengths" else " ".join({code.kernel for code in codes}))
