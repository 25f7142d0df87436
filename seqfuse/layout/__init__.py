"""Index maths: token groups, shard sizes and rotary tables. No Triton, no process groups."""
