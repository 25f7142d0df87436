"""Patterns in which a token is in no single group: sliding, sparse and packed attention."""
