"""What every other package builds on: dtypes, generic checks and PyTorch's private names."""
