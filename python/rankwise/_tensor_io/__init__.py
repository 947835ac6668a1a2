"""Tensor files that only Python can open."""
