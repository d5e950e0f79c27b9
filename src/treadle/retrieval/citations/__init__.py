"""Matching sentences to the passages that support them."""
