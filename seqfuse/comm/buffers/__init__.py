"""The buffers that a plan's all-to-all exchanges send from and receive into."""
