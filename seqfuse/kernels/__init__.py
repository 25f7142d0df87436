"""Triton kernels, their launchers and tile tables. No autograd, no ranks."""
