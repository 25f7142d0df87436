"""The `flash` backend: attention through flash-attn."""
