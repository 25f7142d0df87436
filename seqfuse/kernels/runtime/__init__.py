"""The host's side of a kernel: choosing its tile, compiling, launching and tuning."""
