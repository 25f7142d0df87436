"""Lazy construction: build a model without memory, and make it real one layer at a time."""
