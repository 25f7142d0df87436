"""The attention and linear ops: argument checks, autograd, backends, and one file per strategy."""
