"""One float64 reference, one comparison, one way to start ranks."""

import os

import torch

from seqfuse.tools import reference as reference

# Before anything imports Triton. With a GPU, the same tests run the compiled kernels.
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

os.environ["SEQFUSE_TUNING_FILE"] = ""  # the shipped tiles, whatever this user has tuned

TRITON_BACKENDS = ("triton", "fused")
BACKENDS = ("torch", *TRITON_BACKENDS)
