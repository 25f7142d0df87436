"""One float64 reference, one comparison, one way to start ranks."""

import os

import torch

from seqfuse.comm.group import STRATEGIES
from seqfuse.tools import reference as reference

# Before anything imports Triton. With a GPU, the same tests run the compiled kernels. Without one,
# TRITON_INTERPRET=0 runs `tests/compiled` instead, whose kernels are compiled and then emulated.
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
EMULATED = not ON_GPU and os.environ.setdefault("TRITON_INTERPRET", "1") == "0"

os.environ["SEQFUSE_TUNING_FILE"] = ""  # the shipped tiles, whatever this user has tuned

TRITON_BACKENDS = ("triton", "fused")
BACKENDS = ("torch", *TRITON_BACKENDS)
DENSE_STRATEGIES = tuple(name for name in STRATEGIES if name != "halo")  # it needs a pattern
