"""Sliding, sparse and packed attention."""
