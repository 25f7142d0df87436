"""What `python -m seqfuse` runs: the self-check, tuning and planning."""
