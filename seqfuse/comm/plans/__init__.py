"""Plans: which rank computes what. They are plain data, and equal on every rank."""
