"""Device functions that the kernels share, and the arguments that they take."""
