"""Backends: who multiplies the matrices. Strategies are written once, against `Backend`."""
