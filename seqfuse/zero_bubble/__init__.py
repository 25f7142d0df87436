"""Backward in two passes, for pipeline schedules: the input's gradient, then the weights'."""
