"""Replies as instances of a pydantic model."""
