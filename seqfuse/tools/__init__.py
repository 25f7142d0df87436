"""What `python -m seqfuse` runs: the self-check and tuning."""
