"""The `torch` backend: PyTorch's fused attention where it fits, and plain ops elsewhere."""
