"""Retrievers find the chunks for a query, and postprocessors filter and reorder them."""
