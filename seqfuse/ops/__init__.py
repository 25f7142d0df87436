"""The attention ops: argument checks, autograd, backends, and one file per strategy."""
