"""Layers whose weights are sharded over the ranks, and the matmuls behind them."""
