"""Tests of what only a GPU can get wrong. Without one they run on the CPU, over gloo."""
